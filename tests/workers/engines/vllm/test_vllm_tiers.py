"""Cache tiers under vLLM's own scheduler: two cache groups, a drafter's pages, and several ranks."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.engines import random_tokens, request
from tests.support.tiered import HOST, Agents, disk
from tests.support.tiny_drafters import write_drafters
from tests.support.vllm_workers import BLOCK, needs_vllm, worker_config, worker_here, write_hybrid
from workers.api.request import Sampling
from workers.engines.registry import load_engine
from workers.server.worker import Worker

pytestmark = [needs_vllm, pytest.mark.timeout(900)]

GREEDY = Sampling(temperature=0, logprobs=0)
AGENTS, LENGTH = 6, 300


def config_of(model, tiers, blocks, **options):
    options |= {"num_gpu_blocks_override": blocks, "max_model_len": 512}
    return replace(worker_config("decode", model, options, transport="grpc", peer_share=1.0), tiers=tiers)


async def written(engine):
    await engine.on_cached.__self__.flush()


async def assert_as_computed(remote, turns):
    for asked, answer in turns:
        computed = await remote.ask(replace(asked, salt=asked.id.encode()))
        assert (computed.cached_tokens, computed.tokens) == (0, answer.tokens)
        assert computed.logprobs == pytest.approx(answer.logprobs, abs=1e-4)


async def assert_agents_hit(config, lost_tokens=0):
    agents = Agents(AGENTS, LENGTH, GREEDY)
    async with worker_here(config) as (remote, engine):
        blocks = await remote.idle()
        await agents.turn(remote.ask, after=lambda: written(engine))
        turns = await agents.turn(remote.ask, after=lambda: written(engine))
        turns += await agents.turn(remote.ask, at_once=True)
        for asked, answer in turns:
            assert answer.cached_tokens > len(asked.prompt) - 16 - BLOCK - lost_tokens
        loaded = await remote.metric("baton_tier_hit_tokens_total")
        assert loaded > sum(answer.cached_tokens for _, answer in turns) / 2
        await assert_as_computed(remote, turns[-AGENTS:])
        assert await remote.idle() == blocks
        for name in ("baton_tier_faults_total", "baton_damaged_pages_total"):
            assert not await remote.metric(name)
        return await remote.metric("baton_drafted_tokens_total", outcome="accepted")


async def test_requests_and_jobs_load_both_cache_groups_and_a_bad_file_is_not_used(tmp_path):
    agents, folder = Agents(AGENTS, LENGTH, GREEDY), tmp_path / "cache"
    async with worker_here(config_of(write_hybrid(tmp_path / "model"), disk(folder), 64)) as (remote, engine):
        blocks = await remote.idle()

        async def evict():
            await written(engine)
            for seed in range(5):
                await remote.ask(request(random_tokens(480, seed), 1, prompt_logprobs=0))

        await agents.turn(remote.ask, after=lambda: written(engine))
        await evict()
        turns = await agents.turn(remote.ask, at_once=True)
        await evict()
        # It is its own source, so the prompt is that of a job.
        turns += await agents.turn(lambda asked: remote.ask(asked, remote))
        assert all(answer.cached_tokens > len(asked.prompt) - 16 - BLOCK for asked, answer in turns)
        assert await remote.metric("baton_handoffs_total", outcome="committed") >= AGENTS
        assert not await remote.metric("baton_tier_faults_total")
        await evict()
        for file in folder.glob("*/records/*.window"):
            file.write_bytes(file.read_bytes()[:-4] + b"\x7f" * 4)
        asked = request(agents.contexts[0], 6)
        turns.append((asked, await remote.ask(asked)))
        assert turns[-1][1].cached_tokens == 0
        assert await remote.metric("baton_tier_faults_total", kind="damaged") == 1
        await assert_as_computed(remote, turns[::3])
        assert await remote.idle() == blocks


@pytest.mark.full
@pytest.mark.parametrize("method", ["eagle", "draft_model"])
async def test_a_drafters_pages_are_stored_with_the_models(method, tmp_path):
    model, drafters = write_drafters(tmp_path)
    config = config_of(model, HOST, 32, speculative_config=drafters[method])
    assert await assert_agents_hit(config, lost_tokens=BLOCK)


@pytest.mark.full
async def test_every_rank_gets_its_own_heads_back(tmp_path):
    await assert_agents_hit(config_of(write_hybrid(tmp_path), HOST, 40, tensor_parallel_size=2))


@pytest.mark.full
async def test_a_worker_without_a_prefix_cache_refuses_tiers(tmp_path):
    config = config_of(write_hybrid(tmp_path), HOST, 64, enable_prefix_caching=False)
    engine, shards = await asyncio.to_thread(load_engine, config)
    try:
        with pytest.raises(ValueError, match=r"cannot have cache tiers, .* enable_prefix_caching is off"):
            Worker(config, engine, shards)
    finally:
        shards[0].close()
        engine._executor.shut_down()
        await asyncio.to_thread(engine._executor._thread.shutdown)
