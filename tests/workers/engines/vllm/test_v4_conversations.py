"""Seeded conversations on V4's real cache, at once and in few blocks, with stops, cancels and moves."""

import asyncio
import random
from dataclasses import replace

import pytest

from tests.support.v4_workers import ON_NEWEST, assert_answered, greedy, v4_pair

pytestmark = [
    pytest.mark.skipif(not ON_NEWEST, reason="needs vLLM 0.35: run `make test-vllm-newest`"),
    pytest.mark.full,
]

CONVERSATIONS, TURNS = 12, 3
MEGABYTES = 135, 135
"""Little more than vLLM demands for one sequence."""
SPECULATIONS = {
    "plain": None,
    "dspark": {"method": "dspark", "num_speculative_tokens": 5},
    "mtp": {"method": "mtp", "num_speculative_tokens": 2},
}


def expected(asked):
    from tests.support.vllm_v4 import next_token

    tokens = []
    while len(tokens) < asked.max_tokens and set(tokens[-1:]).isdisjoint(asked.stop_tokens):
        tokens.append(next_token([*asked.prompt, *tokens]))
    return tokens


async def cancel_soon(pair, asked, pick):
    pair.sink._session.start(asked, [pair.source.address])
    await asyncio.sleep(pick.random() * 0.3)
    pair.sink._session.cancel(asked.id)


async def moved(pair, asked, pick):
    async with pair.source.stopped(replace(asked, max_tokens=2000), after=pick.randrange(1, 9)) as begun:
        rest = replace(asked, max_tokens=len(begun.tokens) + 6, generated=begun.tokens, moved=True)
        tokens = begun.tokens + (await pair.sink.ask(rest, pair.source)).tokens
    assert tokens == expected(rest)
    return tokens


async def converse(pair, seed):
    pick, prompt = random.Random(seed), random.Random("shared").choices(range(512), k=200)
    for _ in range(TURNS):
        # Most prompts and answers end near a resume point.
        added = (-len(prompt) + pick.randrange(-14, 4)) % 256 if pick.random() < 0.6 else pick.randrange(120)
        prompt = prompt + pick.choices(range(512), k=added)
        if pick.random() < 0.4:
            await cancel_soon(pair, greedy(prompt, 20), pick)
        if pick.random() < 0.25:
            tokens = await moved(pair, greedy(prompt), pick)
        else:
            asked = replace(greedy(prompt, pick.randrange(1, 20)), stop_tokens=pick.sample(range(512), 25))
            tokens = (await pair.sink.ask(asked, pair.source)).tokens
            assert tokens == expected(asked)
        if pick.random() < 0.8:
            prompt = prompt + tokens


@pytest.mark.parametrize("drafter", SPECULATIONS)
async def test_every_byte_and_token_is_right_and_no_block_is_lost(drafter, tmp_path, caplog):
    async with v4_pair(tmp_path, speculation=SPECULATIONS[drafter], megabytes=MEGABYTES) as pair:
        await asyncio.gather(*(converse(pair, seed) for seed in range(CONVERSATIONS)))
        await assert_answered(pair, [], [])
        for worker in (pair.source, pair.sink):
            assert not await worker.metric("baton_damaged_pages_total")
        assert await pair.sink.metric("baton_handoffs_total", outcome="committed") > CONVERSATIONS
    assert not [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
