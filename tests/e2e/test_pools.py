"""Several of each replica, and what happens when one of them, or Serve's controller, goes."""

import itertools
import os
import re
import signal

import psutil
import pytest

from tests.support.cluster import serve
from tests.support.completions import complete, complete_all, prompt_of, streaming
from tests.support.oracle import assert_greedy
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def baton(model):
    with serve(model, prefill=2, decode=2, routers=2, cache_tokens=4096) as baton:
        yield baton


def test_every_worker_takes_a_share_and_is_counted_once(baton, model):
    workers = baton.workers()
    assert [worker["role"] for worker in workers] == ["prefill", "prefill", "decode", "decode"]
    answers = complete_all(baton, [prompt_of(200, i) for i in range(16)], 20)
    for answer in answers:
        assert_greedy(model, answer.prompt, answer.tokens, answer.logprobs)
    assert all(baton.metric("baton_prompt_tokens_total", worker=worker["id"]) for worker in workers)
    families = [line.split()[2] for line in baton.http.get("/metrics").text.split("\n") if "# TYPE" in line]
    assert len(families) == len(set(families))
    assert baton.metric("baton_prompt_tokens_total") == 16 * 200
    baton.wait_idle()


def test_a_stream_outlives_its_worker_while_the_controller_is_stopped(baton):
    prompt, sampled = prompt_of(50, "moved"), {"temperature": 1, "seed": 7}
    expected = complete(baton, prompt, 300, **sampled).tokens
    siblings = psutil.Process(baton.workers()[0]["pid"]).parent().children()
    (controller,) = [process for process in siblings if process.name().startswith("ray::ServeContr")]
    controller.suspend()
    try:
        with streaming(baton, prompt, 300, **sampled) as stream:
            tokens = list(itertools.islice(stream, 5))
            (victim,) = [worker for worker in baton.workers("decode") if worker["running"]]
            os.kill(victim["pid"], signal.SIGKILL)
            tokens += stream
        assert tokens == expected
        named = re.compile(rf' 200 in .* retries=1 .*failures="{victim["id"]} failed: ')
        wait_for(lambda: named.search(baton.log()), baton.log)
        assert complete(baton, prompt, 5, **sampled).tokens == expected[:5]
        assert len(baton.workers("decode")) == 1
    finally:
        controller.resume()
    wait_for(lambda: len(baton.workers("decode")) == 2, "the replacement", seconds=200, period=0.5)
    baton.wait_idle()
