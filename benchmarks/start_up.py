"""The time from `baton serve` to its first answer, and to the line that says that all of it is ready.

It serves SmolLM2 in fp32 on one prefill and one decode worker. The first answer may need only the second.
With `--against FOLDER`, another checkout of Baton takes turns with this one, on the same packages.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple
from urllib.request import Request, urlopen

import psutil
import typer

from benchmarks.ports import free_port

ROOT = Path(__file__).parents[1]
FLAGS = ["--device=cpu", "--dtype=float32", "--handoff=always"]
BODY = {"messages": [{"role": "user", "content": "What is a relay race?"}], "max_tokens": 8}


class Start(NamedTuple):
    """In seconds."""

    answer: float
    ready: float
    cpu: float
    """Of all processes, until both have happened."""

    def __str__(self) -> str:
        return f"first answer {self.answer:5.2f}, ready {self.ready:5.2f}, CPU {self.cpu:5.2f}"


def baton(checkout: Path) -> list[str]:
    """The command, with that checkout's entry point."""
    entry = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]["baton"]
    return [sys.executable, "-P", "-c", f"import pkgutil; pkgutil.resolve_name({entry!r})()"]


def measure(checkout: Path, dashboard: bool) -> Start:
    port = free_port()
    shown = f"--dashboard-port={free_port()}" if dashboard else "--no-dashboard"
    command = [*baton(checkout), "serve", *FLAGS, f"--port={port}", shown]
    environ = os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryFile("w+") as log, ThreadPoolExecutor(1) as reader:
        began = time.monotonic()
        server = subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, stderr=log, text=True)
        try:
            assert server.stdout
            announced = reader.submit(announced_at, server.stdout)
            answered = answered_at(port, server)
            if answered is None or (ready := announced.result()) is None:
                log.seek(0)
                sys.exit(f"baton serve did not start:\n{log.read()}")
            return Start(answered - began, ready - began, cpu_seconds(psutil.Process(server.pid)))
        finally:
            server.terminate()
            server.wait()


def announced_at(output: IO[str]) -> float | None:
    return time.monotonic() if any("Baton is ready" in line for line in output) else None


def answered_at(port: int, server: subprocess.Popen[str]) -> float | None:
    request = Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(BODY).encode())
    while server.poll() is None:
        with suppress(OSError), urlopen(request) as reply:
            reply.read()
            return time.monotonic()
        time.sleep(0.05)
    return None


def cpu_seconds(root: psutil.Process) -> float:
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def main(against: Path | None = None, rounds: int = 3, dashboard: bool = True) -> None:
    checkouts = {"this": ROOT} | ({"other": against.absolute()} if against else {})
    starts: dict[str, list[Start]] = {name: [] for name in checkouts}
    for _ in range(rounds):
        for name, checkout in checkouts.items():
            starts[name].append(measure(checkout, dashboard))
            print(f"{name:6} {starts[name][-1]}", flush=True)
    medians = {name: Start(*map(statistics.median, zip(*each, strict=True))) for name, each in starts.items()}
    print(f"Medians of {rounds} rounds, in seconds:")
    for name, median in medians.items():
        print(f"{name:6} {median}")
    if against:
        print(f"ratio  {Start(*(ours / theirs for ours, theirs in zip(*medians.values(), strict=True)))}")


if __name__ == "__main__":
    typer.run(main)
