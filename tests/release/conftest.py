"""The last release, from git history, and today's code, each in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import Endpoint, free_port, wait_for
from tests.support.network import require_isolation
from tests.support.paths import ROOT

RELEASE = "bd267e2"


class Release:
    def __init__(self, name, root, log):
        self.root, self.log = root, log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("member.py"), name],
                env=os.environ | {"PYTHONPATH": str(root)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        assert self.ask("home") == str(root)

    def ask(self, *order):
        """Calls a method of its `Member`."""
        print(json.dumps(order), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        assert reply, self.log.read_text()
        return json.loads(reply)

    def close(self):
        self.process.communicate()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE} in git history: clone without --depth")
    root = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
    with contextlib.closing(Release("released", root, root / "log")) as release:
        yield release


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    with contextlib.closing(Release("today", ROOT, tmp_path_factory.mktemp("today") / "log")) as release:
        yield release


@pytest.fixture(scope="session")
def model(released, tmp_path_factory):
    """A tiny V4, which has every kind of plane, as the release wrote it."""
    return released.ask("tiny_model", "v4", str(tmp_path_factory.mktemp("v4")))


@pytest.fixture
def deploy(released, today, model):
    """Starts a router and two workers, each of the release given for it."""
    require_isolation()
    endpoints = []

    def start(router, prefill, decode, *, prefill_settings=(), kernels=False, **settings):
        settings |= {"model": model, "served_model_name": "test", "port": free_port(), "handoff": "always"}
        settings |= {"dtype": "float32", "cache_tokens": 4096, "chunk_tokens": 64}
        workers = prefill.ask("worker", "prefill", settings | dict(prefill_settings), kernels)
        workers |= decode.ask("worker", "decode", settings, kernels)
        endpoints.append(endpoint := Endpoint(settings["port"], "test"))
        endpoint.addresses = list(workers.values())
        endpoint.routes = router.ask("router", workers, settings)
        wait_for(
            lambda: len(endpoint.workers()) == 2 and endpoint.http.get("/health").is_success, "the pools"
        )
        return endpoint

    yield start
    for endpoint in endpoints:
        endpoint.http.close()
    for release in (released, today):
        release.ask("stop")
