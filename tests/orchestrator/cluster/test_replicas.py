"""An application on a Ray that it shares with others, and whose controller may die."""

import subprocess
import sys

import psutil
import pytest

from tests.support.cluster import Baton, ray_environment, serve, shared_ray
from tests.support.completions import complete, complete_all, prompt_of
from tests.support.oracle import assert_greedy
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

JOIN = "import sys; from orchestrator.cluster.connect import join_ray; join_ray(sys.argv[1])\n"
RECOVERED = """
import time
from ray import serve
while True:
    pools = serve.status().applications["baton"].deployments.values()
    if all(list(pool.replica_states) == ["RUNNING"] for pool in pools):
        break
    time.sleep(0.2)
"""
OWN_STATE = """
import asyncio
from orchestrator.cluster.credentials import shared_token
from orchestrator.cluster.scaling import _HeadNotes
assert shared_token("baton") == shared_token("baton") != shared_token("second")
asyncio.run(_HeadNotes("second").put("held", True))
assert [asyncio.run(_HeadNotes(name).get("held")) for name in ("baton", "second")] == [None, True]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def baton(model):
    with serve(model, cache_tokens=2048) as baton:
        yield baton


def run_on_ray(script):
    subprocess.run(
        [sys.executable, "-c", JOIN + script, shared_ray()], env=ray_environment(), check=True, timeout=200
    )


def test_two_applications_of_one_model_share_nothing(baton, model):
    ours = {worker["id"] for worker in baton.workers()}
    with serve(model, name="second", prefill=0, dtype="bfloat16", max_length=64, cache_tokens=256) as second:
        assert {worker["id"] for worker in baton.workers()} == ours
        assert len(second.workers()) == 1
        before = baton.metric("baton_prompt_tokens_total")
        complete(second, prompt_of(20, 0), 4)
        for answer in complete_all(baton, [prompt_of(100, seed) for seed in range(4)], 16):
            assert_greedy(model, answer.prompt, answer.tokens, answer.logprobs)
        assert [each.metric("baton_prompt_tokens_total") for each in (baton, second)] == [before + 400, 20]
        run_on_ray(OWN_STATE)
    complete(baton, prompt_of(100, 9), 4)


@pytest.mark.full
def test_a_second_application_cannot_take_the_firsts_port(baton, model):
    port = int(baton.url.rpartition(":")[2])
    second = Baton(
        model, name="second", prefill=0, cache_tokens=256, host="0.0.0.0", port=port, api_keys="key"
    )
    try:
        wait_for(lambda: "failed to start" in second.log() or "is ready" in second.log(), second.log, 300)
        assert f"the application baton listens on 127.0.0.1:{port}; choose another port" in second.log()
    finally:
        second.stop()


def test_no_worker_is_replaced_when_the_controller_is_killed(baton):
    workers = {worker["pid"] for worker in baton.workers()}
    expected = complete(baton, prompt_of(40, 0), 8).tokens
    actors = psutil.Process(min(workers)).parent().children()
    (controller,) = [process for process in actors if process.name().startswith("ray::ServeContr")]
    controller.kill()
    assert complete(baton, prompt_of(40, 0), 8).tokens == expected
    run_on_ray(RECOVERED)
    assert {worker["pid"] for worker in baton.workers()} == workers
    assert complete(baton, prompt_of(40, 0), 8).tokens == expected
