"""A worker of SGLang is killed in the middle of a handoff. Its peer loses no page, and answers rightly."""

import asyncio
import contextlib
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import pytest_asyncio

from tests.support.engines import random_tokens, request
from tests.support.oracle import assert_greedy
from tests.support.sglang_workers import (
    CHUNK,
    model_package,
    needs_sglang,
    worker_config,
    workers,
    write_model,
)
from tests.support.vllm_workers import worker_process

pytestmark = [needs_sglang, pytest.mark.full, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started(tmp_path_factory):
    """Of each role, a victim in a process of its own and a survivor in this one."""
    model = write_model(tmp_path_factory.mktemp("model"))
    configs = [worker_config(role, model, handoff={"silence_seconds": 60}) for role in ("prefill", "decode")]
    async with contextlib.AsyncExitStack() as stack:
        starting = [await stack.enter_async_context(worker_process(c, model_package())) for c in configs]
        source, sink = await stack.enter_async_context(workers(*configs))
        victims = {config.role: await ready() for config, ready in zip(configs, starting, strict=True)}
        sizes = [(await end.until(lambda status: status.pages.total)).pages.total for end in (source, sink)]
        yield SimpleNamespace(model=model, source=source, sink=sink, victims=victims, sizes=sizes)


@pytest_asyncio.fixture(loop_scope="module")
async def pools(started):
    """No survivor loses a page."""
    yield started
    assert [await started.source.idle(), await started.sink.idle()] == started.sizes


def kill(victim):
    for process in [*psutil.Process(victim.process.pid).children(recursive=True), victim.process]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


async def test_another_prefill_worker_takes_over_from_a_killed_one(pools):
    victim = pools.victims["prefill"]

    async def after_a_read(*_):
        kill(victim)
        await victim.process.wait()

    pools.sink.taps[0].faults.append(after_a_read)
    asked = [request(random_tokens(4 * CHUNK + number, "source")) for number in range(4)]
    answers = await asyncio.gather(*(pools.sink.ask(one, victim, pools.source) for one in asked))
    for one, answer in zip(asked, answers, strict=True):
        assert_greedy(pools.model, one.prompt, answer.tokens, answer.logprobs)
    assert victim.process.returncode == -signal.SIGKILL
    assert await pools.source.metric("baton_prompt_tokens_total") == sum(len(one.prompt) for one in asked)


async def test_a_killed_decode_workers_leases_end_and_its_answers_go_on_elsewhere(pools, monkeypatch):
    victim, pins = pools.victims["decode"], pools.source.engine.pins["kv"]
    decoding, pulling = request(random_tokens(50, "sink"), 3000), request(random_tokens(9 * CHUNK, "sink"))
    victim._session.start(decoding, [pools.source.address])
    outputs = [await victim._queues[decoding.id].get() for _ in range(5)]
    await pools.source.idle()

    def pin_and_kill(pages, pin=pins.pin):
        if pins.pinned and victim.process.returncode is None:
            monkeypatch.undo()
            kill(victim)
        return pin(pages)

    monkeypatch.setattr(pins, "pin", pin_and_kill)
    victim._session.start(pulling, [pools.source.address])
    await victim.process.wait()
    assert await pools.source.idle() == pools.sizes[0]
    resumed = replace(decoding, max_tokens=12, generated=[output.token for output in outputs])
    rest, whole = await asyncio.gather(*(pools.sink.ask(one, pools.source) for one in (resumed, pulling)))
    logprobs = [output.logprob for output in outputs] + rest.logprobs
    assert_greedy(pools.model, decoding.prompt, resumed.generated + rest.tokens, logprobs)
    assert_greedy(pools.model, pulling.prompt, whole.tokens, whole.logprobs)
