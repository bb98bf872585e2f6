"""Sends one case to a router, beside another key's stream and small requests."""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.costly.cases import CHAT, Case, chat
from orchestrator.api.http.open_requests import STALLED_SECONDS

MEMORY_BOUND = 5 << 30
"""Of a router with its builders, as the manual states it."""


@dataclass(frozen=True)
class Router:
    port: int
    process: psutil.Process
    http: httpx.Client
    """It has the bystander's key."""

    def memory(self) -> int:
        total = 0
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


@dataclass(frozen=True)
class Result:
    statuses: set[int]
    longest_pause: float
    slowest_small_request: float
    peak_memory: int


@contextmanager
def start_router() -> Iterator[Router]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "benchmarks.costly.router", str(port)]
    root, headers = Path(__file__).parents[2], {"x-api-key": "other"}
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False
        ) as http,
    ):
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError("The router did not start. Its error is above.")
        yield Router(port, psutil.Process(process.pid), http)


def measure(router: Router, case: Case) -> Result:
    """Raises if the bystander's stream or a small request fails."""
    body, done, streaming = case.body(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(case.callers + 2) as pool, ExitStack() as cleanup:
        cleanup.callback(done.set)
        pause = pool.submit(_longest_pause, router, streaming, done)
        memory = pool.submit(_peak_memory, router, done)
        streaming.wait(60)
        address = "127.0.0.1", router.port
        sockets = [cleanup.enter_context(socket.create_connection(address, 120)) for _ in range(case.callers)]
        calls = [pool.submit(_call, connection, case, body) for connection in sockets]
        if not case.reads:
            _wait_until_blocked(router)
        slowest = _small_request(router)
        while not all(call.done() for call in calls):
            time.sleep(0.05)
            slowest = max(slowest, _small_request(router))
        slowest = max(slowest, _small_request(router))
        done.set()
        statuses = {status for call in calls if (status := call.result())}
        return Result(statuses, pause.result(), slowest, memory.result())


def _call(connection: socket.socket, case: Case, body: bytes) -> int | None:
    head = f"POST {case.path} HTTP/1.1\r\nx-api-key: costly\r\ncontent-length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode())
    connection.sendall(memoryview(body)[: len(body) - case.stalls])
    if case.stalls:
        connection.setblocking(False)
    with suppress(BlockingIOError):
        return int(connection.recv(64).split()[1]) if case.reads else None
    return None


def _wait_until_blocked(router: Router) -> None:
    before, now = 0, 0
    while not now or now != before:
        time.sleep(1.2 * STALLED_SECONDS)
        before, now = now, router.http.get("/status", headers={"x-api-key": "admin"}).json()["fast_tokens"]


def _small_request(router: Router) -> float:
    began = time.monotonic()
    router.http.post(CHAT, content=chat()).raise_for_status()
    return time.monotonic() - began


def _longest_pause(router: Router, streaming: threading.Event, done: threading.Event) -> float:
    with router.http.stream("POST", CHAT, content=chat(stream=True, max_tokens=None)) as response:
        longest, last = 0.0, time.monotonic()
        streaming.set()
        for _ in response.raise_for_status().iter_raw():
            now = time.monotonic()
            longest, last = max(longest, now - last), now
            if done.is_set():
                return longest
    raise RuntimeError("The bystander's stream was ended.")


def _peak_memory(router: Router, done: threading.Event) -> int:
    peak = router.memory()
    while not done.wait(0.05):
        peak = max(peak, router.memory())
    return peak
