"""What a worker costs at rest: its idle CPU, and its memory beside its weights and page pool.

Runs `baton serve` on SmolLM2 in fp32, and first sends enough prompts to touch every page.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import psutil

from benchmarks.ports import free_port
from orchestrator.config.settings import Config
from workers.checkpoint.files import Checkpoint, locate

MIB = 2**20
PROMPT_TOKENS = 256


def weight_bytes(checkpoint: Checkpoint) -> int:
    """As saved. Whatever a worker widens counts against it."""
    return sum(path.stat().st_size for path in checkpoint.path.glob("*.safetensors"))


def pool_bytes(checkpoint: Checkpoint, tokens: int) -> int:
    config = checkpoint.config
    head = config["hidden_size"] // config["num_attention_heads"]
    return int(4 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head * tokens)


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    request = urllib.request.Request(
        url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def measure(url: str, model: str, cache_tokens: int, seconds: float) -> None:
    words = random.Random(0)
    for _ in range(cache_tokens // PROMPT_TOKENS):
        prompt = [words.randrange(100, 10_000) for _ in range(PROMPT_TOKENS)]
        call(f"{url}/v1/completions", {"model": model, "prompt": prompt, "max_tokens": 4})
    workers = {row["role"]: psutil.Process(row["pid"]) for row in call(f"{url}/status")["workers"]}
    time.sleep(2)
    before = {role: sum(process.cpu_times()[:2]) for role, process in workers.items()}
    time.sleep(seconds)
    checkpoint = locate(model, weights=True)
    weights, pool = weight_bytes(checkpoint) / MIB, pool_bytes(checkpoint, cache_tokens) / MIB
    print(f"weights {weights:.0f} MiB, page pool {pool:.0f} MiB")
    for role, process in workers.items():
        idle = (sum(process.cpu_times()[:2]) - before[role]) / seconds
        resident = process.memory_info().rss / MIB
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024
        print(
            f"{role}: idle at {idle:.2%} of a core (target: under 2%); {resident:.0f} MiB resident, "
            f"{resident - weights - pool:.0f} beyond weights and pool (target: at most 1024); peak {peak:.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache-tokens", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    port = free_port()
    flags = ["--device=cpu", "--dtype=float32", f"--cache-tokens={arguments.cache_tokens}", f"--port={port}"]
    command = [str(Path(sys.executable).with_name("baton")), "serve", "--no-dashboard", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            if not any("Baton is ready" in line for line in server.stdout):
                sys.exit("baton serve did not start")
            measure(f"http://127.0.0.1:{port}", Config().model, arguments.cache_tokens, arguments.seconds)
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    main()
