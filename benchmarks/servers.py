"""Starts the servers that benchmarks measure, on loopback, and ends all that they have started."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.ports import free_port

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}
_START_SECONDS, _STOP_SECONDS = 900, 30


@dataclass(frozen=True)
class Started:
    process: subprocess.Popen[bytes]
    log: Path

    def wait_for(self, url: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(url):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{url} did not come up:\n{self.log.read_text(errors='replace')[-4000:]}")
            time.sleep(0.5)


@contextmanager
def started(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Started]:
    """A program with no folder is one of this Python environment's."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [Path(sys.executable).parent / command[0], *command[1:]],
            env={**os.environ, **ENVIRONMENT, **variables},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield Started(process, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def servers(commands: Sequence[tuple[Sequence[str], Mapping[str, str]]]) -> Iterator[list[str]]:
    """Runs each command, with its variables, on a port of its own. Gives the URLs once all are healthy."""
    with ExitStack() as stack:
        by_url = {}
        for command, variables in commands:
            port = str(free_port())
            server = started([*command, "--host", "127.0.0.1", "--port", port], variables)
            by_url[f"http://127.0.0.1:{port}"] = stack.enter_context(server)
        for url, each in by_url.items():
            each.wait_for(f"{url}/health")
        yield list(by_url)


def cpu_seconds(pid: int) -> float:
    """Of all of a process's threads. psutil counts in steps of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
