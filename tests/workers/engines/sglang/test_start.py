"""What keeps a worker from starting, other ways to run one, and what ends it."""

import asyncio
import os
import signal

import psutil
import pytest

from tests.support.engines import random_tokens, request
from tests.support.oracle import assert_greedy
from tests.support.request_fields import check_limits
from tests.support.sglang_workers import needs_sglang, worker_config, workers, write_model
from tests.support.waiting import until
from transfer.protocol.messages import Cause
from workers.api.request import Finish
from workers.engines.registry import load_engine
from workers.engines.sglang.process import SglangFailed

pytestmark = [needs_sglang, pytest.mark.full]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def test_a_worker_whose_plug_in_is_not_loaded_does_not_start(model, monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    with pytest.raises(SglangFailed, match="has not loaded Baton's plug-in"):
        load_engine(worker_config("prefill", model))


async def test_two_ranks_hand_over_and_both_are_checked(model, monkeypatch):
    # On a CPU, SGLang wants a NUMA node for each rank, or else to be told their cores.
    cores = sorted(os.sched_getaffinity(0))
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", f"{cores[0]}|{cores[-1]}")
    options, handoff = {"tp_size": 2}, {"silence_seconds": 60}
    async with workers(
        *(worker_config(role, model, options, handoff) for role in ("prefill", "decode"))
    ) as ends:
        source, sink = ends
        sink.taps[1].faults.append(sink.taps[1].damage)
        asked = [request(random_tokens(length), 6) for length in (1, 16, 100, 200)]
        answers = await asyncio.gather(*(sink.ask(one, source) for one in asked))
        for one, answer in zip(asked, answers, strict=True):
            assert_greedy(model, one.prompt, answer.tokens, answer.logprobs)
        assert await sink.metric("baton_handoffs_total", outcome=Cause.DAMAGED) == 1
        await check_limits(lambda one, _: sink.ask(one, source), model)
        assert await source.idle() == await sink.idle()
        ranks = psutil.Process(sink.engine._schedulers.pid).children()
    await until(
        lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks)
    )


async def test_without_a_prefill_pool_a_worker_answers_alone_and_fails_with_its_scheduler(model):
    async with workers(worker_config("decode", model, disaggregated=False)) as (worker,):
        prompt, pid = random_tokens(100), worker.engine._schedulers.pid
        for cached in (0, 96):
            answer = await worker.ask(request(prompt))
            assert_greedy(model, prompt, answer.tokens, answer.logprobs)
            assert answer.cached_tokens == cached
        await check_limits(lambda one, _: worker.ask(one), model)
        await worker.idle()
        await until(lambda: not worker.engine.stats().step_seconds)
        os.kill(pid, signal.SIGSTOP)
        stuck = asyncio.create_task(worker.outcome(request(prompt)))
        await until(lambda: worker.engine.stats().step_seconds > 0.2)
        os.kill(pid, signal.SIGKILL)
        assert (await stuck).finish is Finish.ERROR
        assert "scheduler has ended" in (await worker.client.status()).health_problem
