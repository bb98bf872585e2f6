"""DeepSeek's own drafter through a handoff, beside a single vLLM. On a CPU, MLA has no prefix cache."""

import asyncio

import pytest

from tests.support.engines import random_tokens, request
from tests.support.single_vllm import single_vllm
from tests.support.tiny_drafters import write_mtp
from tests.support.vllm_workers import OPTIONS, needs_vllm, worker_config, worker_here

pytestmark = [needs_vllm, pytest.mark.full]


async def test_a_handoff_gives_a_single_vllms_tokens_and_share_of_accepted_drafts(tmp_path):
    model, drafters = write_mtp(tmp_path)
    config = worker_config("decode", model, {"speculative_config": drafters["mtp"]}, transport="grpc")
    asked = [request(random_tokens(length, vocabulary=40), 16) for length in (9, 16, 17, 50)]
    single = await asyncio.to_thread(single_vllm, config.engine, asked)
    # It is its own source.
    async with worker_here(config) as (worker, _):
        assert [(await worker.ask(one, worker)).tokens for one in asked] == single.tokens
        assert await worker.metric("baton_handoffs_total", outcome="committed") == len(asked)
        accepted = await worker.metric("baton_drafted_tokens_total", outcome="accepted")
        share = accepted / await worker.metric("baton_drafted_tokens_total")
        async with asyncio.timeout(60):
            await worker.ask(request(random_tokens(OPTIONS["max_num_batched_tokens"] + 9), 2))
    print(f"mtp: {share:.1%} of the drafts accepted, and {single.share:.1%} by a single vLLM")
    assert 0.1 < single.share < 0.9
    assert share == pytest.approx(single.share, abs=0.02)
