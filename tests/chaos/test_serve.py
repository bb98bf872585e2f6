"""What only Ray Serve can do about a fault, on a real `baton serve`."""

import asyncio
import contextlib
import json
import os
import signal

import httpx
import psutil
import pytest

from tests.chaos.workload import Crowd
from tests.chaos.wrong_weights import assert_taken_out_and_replaced
from tests.support.api import BODIES
from tests.support.cluster import serve
from tests.support.completions import complete, prompt_of, streaming
from tests.support.paths import ROOT
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

# Serve starts the workers, so the faults get in by Python's own hook. A file named after a process arms it.
SITECUSTOMIZE = """
import json, os, pathlib, threading, time

def watch():
    order = pathlib.Path(__file__).with_name(f"{os.getpid()}.json")
    while not order.exists():
        time.sleep(0.5)
    from tests.chaos.faults import Saboteur

    saboteur = Saboteur(lambda *_: None)
    for fault, *args in json.loads(order.read_text()):
        getattr(saboteur, fault)(*args)
    order.unlink()

def start():
    threading.Thread(target=watch, daemon=True).start()

start()
os.register_at_fork(after_in_child=start)  # Workers are forks, which have none of their parent's threads.
"""


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return folder


@pytest.fixture(scope="module")
def baton(model, orders):
    env = {"PYTHONPATH": os.pathsep.join([str(orders), str(ROOT)])}
    options = {"dtype": "float32", "device": "cpu", "deterministic": True, "cache_tokens": 4096}
    with serve(model, embedded=True, env=env, prefill=1, decode=2, **options) as baton:
        yield baton


def arm(orders, worker, *faults):
    (draft := orders / "draft").write_text(json.dumps(faults))
    order = draft.rename(orders / f"{worker['pid']}.json")
    wait_for(lambda: not order.exists(), "the worker to take its orders")


def wait_for_replacement(baton, worker):
    def replaced():
        ids = [row["id"] for row in baton.workers()]
        return len(ids) == 3 and worker["id"] not in ids

    wait_for(replaced, f"a replacement for {worker['id']}", 600, 0.5)
    wait_for(lambda: not psutil.pid_exists(worker["pid"]), "the old process to end", 120)
    baton.wait_idle()


@pytest.mark.parametrize("how", ["killed", "stopped", "hung"])
def test_a_lost_decode_worker_is_restarted_and_its_stream_goes_on(baton, orders, how):
    prompt, sampled = prompt_of(50, how), {"temperature": 1, "seed": 7}
    with streaming(baton, prompt, 300, **sampled) as stream:
        tokens = [next(stream)]
        (victim,) = [worker for worker in baton.workers("decode") if worker["running"]]
        if how == "hung":
            arm(orders, victim, ["hang", 5])
        else:
            os.kill(victim["pid"], signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        tokens += stream
    assert tokens == complete(baton, prompt, 300, **sampled).tokens
    wait_for_replacement(baton, victim)


def test_a_source_that_keeps_failing_digests_is_restarted(baton, orders, scripts):
    (victim,) = baton.workers("prefill")
    arm(orders, victim, ["rot"])
    crowd = Crowd(baton.url, scripts)
    asyncio.run(crowd.run(4, lambda: True))
    crowd.assert_all_right()
    wait_for_replacement(baton, victim)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_whose_weights_change_is_out_within_a_minute_and_is_restarted(baton, orders, role):
    victim = baton.workers(role)[0]
    assert_taken_out_and_replaced(baton, victim["id"], lambda: arm(orders, victim, ["change_weights"]))
    wait_for_replacement(baton, victim)


def test_a_dead_routers_requests_are_freed_and_it_is_restarted(baton):
    siblings = psutil.Process(baton.workers()[0]["pid"]).parent().children()
    (router,) = [process for process in siblings if "baton:router" in process.cmdline()[0]]
    before = baton.metric("baton_generated_tokens_total")
    with streaming(baton, prompt_of(50, "orphan"), 4000) as stream:
        next(stream)
        router.kill()

    def back():
        with contextlib.suppress(httpx.TransportError):
            return baton.http.get("/health").is_success and len(baton.workers()) == 3

    wait_for(lambda: not router.is_running(), "the router to end")
    wait_for(back, "a new router", 600, 0.5)
    baton.wait_idle()
    assert baton.metric("baton_generated_tokens_total") - before < 1000


def test_streams_that_outlast_the_drain_end_with_an_error(model):
    endless = {
        "model": "test",
        "stream": True,
        "ignore_eos": True,
        "max_tokens": 10**6,
        "logit_bias": {"70": 100},
    }
    with (
        serve(model, embedded=True, device="cpu", prefill=1, decode=1, drain_seconds=1) as baton,
        httpx.Client(base_url=baton.url, timeout=120, trust_env=False) as http,
        contextlib.ExitStack() as open_streams,
    ):
        streams = {
            path: open_streams.enter_context(http.stream("POST", path, json=body | endless))
            for path, body in BODIES.items()
        }
        baton.process.terminate()
        for path, stream in streams.items():
            lines = stream.raise_for_status().iter_lines()
            last = json.loads([line[6:] for line in lines if line.startswith("data: {")][-1])
            assert "is stopping" in (last.get("error") or last["response"]["error"])["message"], path
        assert baton.process.wait(120) == 0
    assert "Traceback" not in baton.log()
    assert " 499 in " not in baton.log()
    assert baton.log().count(" 503 in ") == len(streams)
