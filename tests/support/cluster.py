"""Real `baton serve` processes, on a Ray that the whole test run shares."""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks.ports import free_port as free_port
from orchestrator.cluster.environment import embedded_environment
from orchestrator.cluster.folders import make_scratch
from orchestrator.cluster.supervisor import kill_session
from orchestrator.config.sources import flag
from orchestrator.operations.samples import Samples
from tests.support.network import require_isolation
from tests.support.waiting import wait_for

BATON = str(Path(sys.executable).with_name("baton"))
START_SECONDS = 400
HEAD = """
import os, sys
from pathlib import Path
from orchestrator.cluster.connect import start_ray
from orchestrator.cluster.fork_server import start_fork_servers
from orchestrator.cluster.supervisor import kill_session
start_fork_servers(Path(sys.argv[1]), "torch")
print(start_ray(Path(sys.argv[1])), flush=True)
sys.stdin.read()
kill_session(os.getpid())
os._exit(0)
"""


@functools.cache
def _scratch():
    path = make_scratch()
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def environment():
    """The environment of a test's `baton`: none of the user's settings, and a Ray token of its own."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("BATON_", "RAY_"))}
    # The cache by name, since the shared Ray's processes have another home.
    return kept | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "RAY_AUTH_TOKEN_PATH": str(_scratch() / "token"),
    }


def ray_environment():
    """The environment of a process that starts or joins the shared Ray."""
    return environment() | embedded_environment(environment())


@functools.cache
def shared_ray():
    """The address of a Ray that lasts as long as this process."""
    require_isolation()
    head = subprocess.Popen(
        [sys.executable, "-P", "-c", HEAD, str(_scratch())],
        env=ray_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(kill_session, head.pid)
    atexit.register(head.communicate)
    address = head.stdout.readline().strip()
    assert address, "the shared Ray did not start"
    return address


class Endpoint:
    """A router's HTTP port."""

    def __init__(self, port, model):
        self.model = model
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self.url, timeout=300, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=300)

    def workers(self, role=None):
        rows = self.http.get("/status").raise_for_status().json()["workers"]
        return [row for row in rows if role in (None, row["role"])]

    def metric(self, name, **labels):
        """The sum of the samples of that name that have these labels."""
        return Samples(self.http.get("/metrics").raise_for_status().text).total(name, **labels)

    def wait_idle(self):
        """Wait until no worker has a sequence, or a page that is live, pinned or quarantined."""

        def idle():
            rows = self.workers()
            held = [row["pages"][state] for row in rows for state in ("live", "pinned", "quarantined")]
            return rows and not any(held) and not any(row["running"] + row["waiting"] for row in rows)

        # Shorter than a lease, so that pages which only an expiry frees count as lost.
        wait_for(idle, lambda: f"idle workers: {self.workers()}", seconds=20)


class Baton(Endpoint):
    """One `baton serve`. Keywords are its flags. Unlike its default, `handoff` is `always`."""

    def __init__(self, model, *, embedded=False, cwd=None, env=None, wrapper=(), **flags):
        require_isolation()
        where = {"dashboard": False} if embedded else {"address": shared_ray()}
        flags = {
            "model": model,
            "port": free_port(),
            "served_model_name": "test",
            "handoff": "always",
            **where,
            **flags,
        }
        super().__init__(flags["port"], flags["served_model_name"] or str(model))
        descriptor, self._log = tempfile.mkstemp(dir=_scratch(), suffix=".log")
        self.process = subprocess.Popen(
            [*wrapper, BATON, "serve", *_arguments(flags)],
            env=(environment() if embedded else ray_environment()) | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)

    def log(self):
        return Path(self._log).read_text(errors="replace")

    def wait_for_line(self, text):
        def seen():
            ended = self.process.poll() is not None
            found = text in self.log()
            assert found or not ended, f"baton serve ended:\n{self.log()}"
            return found

        wait_for(seen, lambda: f"{text!r} in:\n{self.log()}", START_SECONDS, period=0.1)

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.http.close()
        self.process.send_signal(number)
        return self.process.wait(120)


@contextlib.contextmanager
def serve(model, **options):
    """A ready `Baton`. The shared Ray holds one of each name; `embedded=True` gives it a Ray of its own."""
    baton = Baton(model, **options)
    try:
        baton.wait_for_line("Baton is ready")
        yield baton
    finally:
        baton.stop()
        print(baton.log())


def _arguments(flags):
    for key, value in flags.items():
        if isinstance(value, bool):
            yield flag(key if value else f"no_{key}")
        elif value is not None:
            yield f"{flag(key)}={value}"
