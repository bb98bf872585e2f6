"""A session's next turn, through real workers."""

import asyncio

import pytest

from tests.support.engines import random_tokens, request, running
from tests.support.pools import metric, pools
from transfer.handoff.peer import HandoffFailed
from transfer.protocol.messages import Cause
from workers.api.engine import Engine
from workers.engines.torch.engine import TorchEngine

PROMPT, ANSWER, MORE = random_tokens(100), 30, random_tokens(21)


def computed(worker):
    return metric(worker, "baton_prompt_tokens_total")


def received(worker):
    return metric(worker, "baton_transfer_bytes_total")


async def next_prompt(cluster):
    return [*PROMPT, *(await cluster.generate(request(PROMPT, ANSWER))).tokens, *MORE]


async def quiet_bits(model, prompt):
    async with running(model) as driver:
        return (await driver.generate(request(prompt, 3))).bits


async def test_prefill_pulls_what_decode_generated_and_decode_only_what_it_lacks(model):
    async with pools(model, prefill=1, decode=1, page_tokens=4) as cluster:
        prefill, decode = cluster.workers
        prompt = await next_prompt(cluster)
        layout, before = decode._engine.layout, (computed(prefill), received(decode))
        held = layout.resume_point(known := len(PROMPT) + ANSWER - 1)
        assert held > len(PROMPT) and not received(prefill)
        answer = await cluster.generate(request(prompt, 3))
        assert answer.cached_tokens == held
        assert computed(prefill) - before[0] == len(prompt) - 1 - held
        manifest = layout.manifest(len(prompt) - 1)
        new = sum(
            p.page_bytes for p in layout.planes for i in manifest[p.name] if i >= known // p.page_tokens
        )
        assert received(prefill) and received(decode) - before[1] == new
        await cluster.wait_idle()
    assert answer.bits == await quiet_bits(model, prompt)


async def test_a_fetch_works_with_the_defaults_of_the_engine_interface(llama, monkeypatch):
    monkeypatch.setattr(TorchEngine, "least_computed", Engine.least_computed)
    monkeypatch.setattr(TorchEngine, "keep", Engine.keep)
    async with pools(llama, prefill=1, decode=1) as cluster:
        prompt = await next_prompt(cluster)
        answer = await cluster.generate(request(prompt, 3))
        await cluster.wait_idle()
    assert (answer.cached_tokens, answer.bits) == (128, await quiet_bits(llama, prompt))


async def test_a_failed_fetch_costs_only_the_computing(llama, monkeypatch):
    async def fail(*_):
        raise HandoffFailed(Cause.UNREACHABLE, "no route")

    async with pools(llama, prefill=1, decode=1) as cluster:
        prompt = await next_prompt(cluster)
        monkeypatch.setattr(cluster.workers[0]._handoffs, "pull", fail)
        answer = await cluster.generate(request(prompt, 3))
        assert metric(cluster.workers[1], "baton_handoffs_total", outcome="committed") == 2
    assert (answer.cached_tokens, answer.bits) == (96, await quiet_bits(llama, prompt))


async def test_sessions_in_full_pools_do_not_wait_for_each_other(llama):
    async def session(generate, number):
        prompt, bits = random_tokens(20, number), []
        for turn in range(3):
            answer = await generate(request(prompt, 9))
            prompt, bits = [*prompt, *answer.tokens, *random_tokens(9, turn)], bits + answer.bits
        return bits

    async with pools(llama, prefill=1, decode=1, cache_tokens=160, page_tokens=4, max_sequences=2) as cluster:
        answers = await asyncio.gather(*(session(cluster.generate, n) for n in range(4)))
        assert received(cluster.workers[0])
        outcomes = [metric(each, "baton_handoffs_total", outcome="cancelled") for each in cluster.workers]
        assert outcomes == [0, 0], "a fetch ran out of time"
        await cluster.wait_idle()
    async with running(llama) as driver:
        assert answers == await asyncio.gather(*(session(driver.generate, n) for n in range(4)))


@pytest.mark.parametrize(("more", "handoffs"), [(10, 1), (80, 2)])
async def test_only_a_long_tail_goes_to_prefill(llama, more, handoffs):
    async with pools(llama, prefill=1, decode=1, min_handoff_tokens=64) as cluster:
        await cluster.generate(request(PROMPT, 1))
        answer = await cluster.generate(request(PROMPT + random_tokens(more), 1))
        assert metric(cluster.workers[1], "baton_handoffs_total", outcome="committed") == handoffs
        assert answer.cached_tokens == 96
