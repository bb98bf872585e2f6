"""Limits and scores, between real workers."""

import asyncio

from tests.support.engines import random_tokens, request
from tests.support.pools import pools, read
from tests.support.request_fields import check_limits, check_min_p, check_prompt_scores
from tests.support.tiny_llama import EOS, write_tiny_llama
from tests.support.waiting import until
from workers.api.request import Finish, Sampling, ThinkingBudget
from workers.engines.torch.engine import TorchEngine


async def test_they_hold_through_a_handoff_the_cache_and_a_resume(tmp_path):
    async with pools(model := write_tiny_llama(tmp_path), prefill=1, decode=1, chunk_tokens=64) as cluster:

        async def ask(asked, _):
            return await cluster.generate(asked)

        await check_limits(ask, model)
        await check_min_p(ask)
        await check_prompt_scores(ask)
        await cluster.wait_idle()


async def test_they_hold_across_a_move(tmp_path, monkeypatch):
    sampling = Sampling(min_p=0.1, logit_bias={70: 60.0, 71: 60.0, EOS: 100.0}, logprobs=0)
    fields = {"min_tokens": 12, "thinking_budget": ThinkingBudget(8, "", "!", [3]), "prompt_logprobs": 1}
    asked = request(random_tokens(20), 30, sampling, stop_tokens=[EOS], **fields)
    async with pools(write_tiny_llama(tmp_path), decode=1) as cluster:
        quiet, (old,) = await cluster.generate(asked), cluster.workers

        async def compute(work):
            if stream.backlog >= 3:
                await until(lambda: old._engine._moving)
            return await TorchEngine._compute(old._engine, work)

        stream = cluster.start(asked)
        monkeypatch.setattr(old._engine, "_compute", compute)
        await until(lambda: stream.backlog >= 3)
        new = await cluster.add("decode")
        _, moved = await asyncio.gather(cluster.remove(old), read(stream))
        assert new._engine.stats().generated_tokens
    assert (len(moved.tokens), moved.tokens[8], moved.finish) == (13, 3, Finish.STOP)
    assert moved.bits == quiet.bits
    assert [each.prompt_scores for each in moved.outputs] == [quiet.outputs[0].prompt_scores, *[None] * 12]
