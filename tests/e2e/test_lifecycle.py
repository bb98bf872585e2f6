"""Starting and stopping `baton serve`, as its user sees it."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket

import httpx
import psutil
import pytest
import yaml

from orchestrator.cluster.supervisor import session_members
from tests.support.cluster import Baton, free_port, serve
from tests.support.completions import complete, prompt_of, streaming
from tests.support.oracle import assert_greedy
from tests.support.paths import ROOT
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def session_of(baton):
    """The session that holds all of Ray."""
    children = wait_for(psutil.Process(baton.process.pid).children, "Ray's driver")
    return children[0].pid


def assert_listens_on_loopback(baton):
    processes = psutil.Process(baton.process.pid).children(recursive=True)
    sockets = [
        (p.name(), c) for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    assert len(sockets) > 5
    assert [(name, each.laddr) for name, each in sockets if each.laddr.ip not in LOOPBACK] == []


def test_an_embedded_ray_from_start_to_ctrl_c(model, tmp_path):
    for package in ("workers", "transfer"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('a file of the user')")
    (tmp_path / "relative").symlink_to(model)
    options = {"prefill": 0, "threads": 1, "cache_tokens": 1024, "drain_seconds": 200}
    with serve("relative", embedded=True, cwd=tmp_path, **options) as baton:
        assert baton.http.get("/health").status_code == 200
        assert f"curl {baton.url}/v1/chat/completions" in baton.log()
        assert [worker["role"] for worker in baton.workers()] == ["decode"]
        answer = complete(baton, prompt_of(40, 0), 8)
        assert_greedy(model, answer.prompt, answer.tokens, answer.logprobs)
        assert_listens_on_loopback(baton)
        processes = psutil.Process(baton.process.pid).children(recursive=True)
        session = session_of(baton)
        assert {os.getsid(process.pid) for process in processes} == {session}
        with streaming(baton, prompt_of(40, 1), 500) as tokens:
            next(tokens)
            baton.process.send_signal(signal.SIGINT)
            assert len(list(tokens)) == 499
        assert baton.process.wait(60) == 0
    assert session_members(session) == []
    assert "Traceback" not in baton.log()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_the_start_leaves_no_process(model, number):
    baton = Baton(model, embedded=True)
    try:
        baton.wait_for_line("Starting Ray")
        session = session_of(baton)
        wait_for(lambda: len(session_members(session)) > 2, "Ray's first processes")
    finally:
        status = baton.stop(number)
    if number == signal.SIGINT:
        assert (status, session_members(session)) == (0, [])
    wait_for(lambda: not session_members(session), "the last process to end")
    assert "Traceback" not in baton.log()


def failure_of(baton):
    try:
        return baton.process.wait(300), baton.log()
    finally:
        baton.stop()


def test_a_worker_that_cannot_start_gives_its_cause(tmp_path):
    broken = write_tiny_llama(tmp_path)
    (broken / "model.safetensors").write_bytes(b"cut short")
    status, log = failure_of(Baton(broken, prefill=0))
    assert status == 1
    assert re.search(r"^baton: a decode replica failed to start: .*model\.safetensors", log, re.MULTILINE), (
        log
    )


@pytest.mark.parametrize("mistake", ["model", "architecture", "port", "dashboard", "address", "variable"])
def test_a_mistake_gets_one_line_before_ray_starts(model, tmp_path, mistake):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        port = busy.getsockname()[1]
        options, words = {
            "model": ({"model": tmp_path / "absent"}, "absent"),
            "architecture": ({"model": tmp_path}, "mamba"),
            "port": ({"port": port}, f"{port}: address already in use"),
            "dashboard": ({"dashboard": True, "dashboard_port": port}, "--dashboard-port"),
            "address": ({"address": f"127.0.0.1:{free_port()}"}, "no Ray cluster answers"),
            "variable": ({"env": {"BATON_PREFIL": "2"}}, "BATON_PREFILL"),
        }[mistake]
        status, log = failure_of(Baton(**{"model": model, "embedded": True, **options}))
    (line,) = log.splitlines()
    assert status == 2
    assert words in line


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_with_the_dashboard_nothing_leaves_loopback_and_the_pools_scale(model, tmp_path):
    trace, token, port = tmp_path / "trace", tmp_path / "new" / "token", free_port()
    # With -D the tracer is no parent, so signals reach baton itself.
    wrapper = [
        "strace",
        "-D",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-s0",
        "-o",
        trace,
    ]
    options = {"dashboard": True, "dashboard_port": port, "env": {"RAY_AUTH_TOKEN_PATH": str(token)}}
    with serve(model, embedded=True, wrapper=wrapper, cache_tokens=1024, **options) as baton:
        url = f"http://127.0.0.1:{port}/api/v1/applications/baton/deployments/decode/scale"
        assert httpx.post(url, json={"target_num_replicas": 2}).status_code == 401
        key = {"Authorization": f"Bearer {token.read_text()}"}
        for count in (2, 1):
            httpx.post(url, json={"target_num_replicas": count}, headers=key, timeout=60).raise_for_status()
            wait_for(lambda: len(baton.workers("decode")) == count, f"{count} workers", 200, 0.5)  # noqa: B023
            complete(baton, prompt_of(40, count), 4)
        assert_listens_on_loopback(baton)
        # The Serve config of the manual replaces the application.
        manual = (ROOT / "docs/operate/configuration.md").read_text()
        declared = yaml.safe_load(re.search(r"```yaml\n(proxy_location.*?)```", manual, re.DOTALL)[1])
        args = {"model": str(model), "prefill": 0, "cache-tokens": 512, "port": int(baton.url.split(":")[-1])}
        declared["applications"][0]["args"] = args
        url = f"http://127.0.0.1:{port}/api/serve/applications/"
        httpx.put(url, json=declared, headers=key, timeout=60).raise_for_status()

        def replaced():
            with contextlib.suppress(httpx.TransportError):
                return [(row["role"], row["pages"]["free"]) for row in baton.workers()] == [("decode", 32)]

        wait_for(replaced, "the declared application", 300, 0.5)
    reached = re.findall(r'htons\((\d+)\)[^}]*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(reached) > 20
    assert {(port, host) for port, host in reached if host not in LOOPBACK or port == "53"} == set()
