"""What cache tiers give to real workers on the torch engine, and whom they give nothing."""

from dataclasses import replace

import pytest
import torch

from tests.support.deepseek import write_variant
from tests.support.engines import random_tokens, request, running
from tests.support.pools import metric, pools
from tests.support.tiered import HOST, SEEDED, Agents, counters, disk, flush
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import until
from tests.support.weights import change_weights
from transfer.pages.layout import Role
from workers.engines.torch.stepping import SteppingEngine

AGENTS, LENGTH = 8, 300
QUARTER = {"cache_tokens": 768, "max_length": 512, "deterministic": True}
"""A pool for two of the eight agents."""


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def write_model(name, folder):
    return write_tiny_llama(folder) if name == "llama" else write_variant(name, folder)


async def assert_same_bits(model, turns):
    """As those of one worker without tiers, which computes every prompt."""
    async with running(model, deterministic=True) as plain:
        for asked, answer in turns:
            assert answer.bits == (await plain.generate(replace(asked, salt=asked.id.encode()))).bits


@pytest.mark.parametrize(
    ("name", "tier", "prefill"),
    [
        ("llama", "host", 0),
        ("v4", "disk", 0),
        full("llama", "disk", 1),
        full("v4", "host", 1),
        full("v32", "disk", 0),
        full("v4-odd-ratios", "disk", 1),
        full("v4-window-only", "disk", 0),
    ],
)
async def test_agents_that_outgrow_the_pool_hit_the_tier_and_get_the_same_bits(name, tier, prefill, tmp_path):
    model = write_model(name, tmp_path / "model")
    agents, tiers = Agents(AGENTS, LENGTH), HOST if tier == "host" else disk(tmp_path / "cache")
    async with pools(model, prefill=prefill, decode=1, tiers=tiers, **QUARTER) as cluster:
        layout = cluster.workers[0]._engine.layout
        first = await agents.turn(cluster.generate, after=lambda: flush(*cluster.workers))
        if all(plane.slides for plane in layout.planes):  # Even a small pool holds every agent's window.
            for pool in cluster.workers[0]._engine.pins.values():
                pool.release(pool.allocate(pool.available))
        second = await agents.turn(cluster.generate)
        for (asked, before), (_, answer) in zip(first, second, strict=True):
            assert before.cached_tokens == 0
            assert answer.cached_tokens == layout.resume_point(len(asked.prompt) + 5)
        loaded = sum(counters(worker, tier).loaded_tokens for worker in cluster.workers)
        assert loaded >= sum(answer.cached_tokens for _, answer in second) * 0.7
        await cluster.wait_idle()
    assert (Role.INDEX_K in {plane.role for plane in layout.planes}) == (
        name not in ("llama", "v4-window-only")
    )
    await assert_same_bits(model, second)


@pytest.mark.parametrize(("name", "prefill"), [("llama", 0), ("llama", 1), full("v4", 0), full("v4", 1)])
async def test_agents_that_ask_at_once_do_not_evict_each_others_loads(name, prefill, tmp_path):
    model, agents = write_model(name, tmp_path), Agents(AGENTS, LENGTH)
    async with pools(model, prefill=prefill, decode=1, tiers=HOST, **QUARTER) as cluster:
        await agents.turn(cluster.generate, after=lambda: flush(*cluster.workers))
        turns = await agents.turn(cluster.generate, at_once=True)
        assert min(answer.cached_tokens for _, answer in turns) >= 256
        await cluster.wait_idle()
    await assert_same_bits(model, turns)


async def test_a_new_prefill_worker_fetches_what_the_decode_worker_has_in_its_tier(llama):
    agents = Agents(4, LENGTH)
    async with pools(llama, decode=1, tiers=HOST, **QUARTER) as cluster:
        (decode,) = cluster.workers
        await agents.turn(cluster.generate, after=lambda: flush(decode))
        prefill = await cluster.add("prefill")
        turns = await agents.turn(cluster.generate)
        assert all(answer.cached_tokens >= LENGTH - 16 for _, answer in turns)
        assert counters(decode, "host").loaded_tokens > 2 * LENGTH
        assert 0 < metric(prefill, "baton_prompt_tokens_total") < 4 * 32
    await assert_same_bits(llama, turns)


async def test_without_tiers_those_agents_miss(llama):
    agents = Agents(AGENTS, LENGTH)
    async with pools(llama, decode=1, **QUARTER) as cluster:
        await agents.turn(cluster.generate)
        assert not any(answer.cached_tokens for _, answer in await agents.turn(cluster.generate))


async def test_the_disk_gives_what_host_memory_has_lost(llama, tmp_path):
    agents, tiers = Agents(AGENTS, LENGTH), disk(tmp_path, host_bytes=1 << 20)
    async with pools(llama, decode=1, tiers=tiers, **QUARTER) as cluster:
        (worker,) = cluster.workers
        await agents.turn(cluster.generate, after=lambda: flush(worker))
        agents.contexts.reverse()
        turns = await agents.turn(cluster.generate)
        assert all(answer.cached_tokens >= LENGTH - 16 for _, answer in turns)
        assert counters(worker, "host").loaded_tokens and counters(worker, "disk").loaded_tokens
    await assert_same_bits(llama, turns)


async def test_a_worker_that_stops_writes_what_it_owes_for_its_successor(llama, tmp_path):
    agents = Agents(3, LENGTH)
    async with pools(llama, decode=1, tiers=disk(tmp_path)) as cluster:
        (worker,) = cluster.workers
        owed, save = [], worker._engine.on_cached
        worker._engine.on_cached = owed.append
        await agents.turn(cluster.generate)
        for sequence in owed:
            save(sequence)
        await cluster.remove(worker)
        await cluster.add("decode")
        for asked, answer in await agents.turn(cluster.generate):
            assert answer.cached_tokens >= 0.9 * len(asked.prompt)


async def test_another_model_other_kernels_or_another_salt_never_hit(llama, tmp_path, monkeypatch):
    other, prompt = write_tiny_llama(tmp_path / "other", seed=1), random_tokens(LENGTH)

    async def cached(model, salt=b"ours", **settings):
        async with pools(model, decode=1, tiers=disk(tmp_path / "cache"), **settings) as cluster:
            answer = await cluster.generate(request(prompt, 2, salt=salt))
            await flush(*cluster.workers)
            return answer.cached_tokens

    assert await cached(llama) == 0
    assert await cached(other) == 0
    assert await cached(llama, salt=b"theirs") == 0
    assert await cached(llama, dtype="bfloat16") == 0
    assert await cached(llama) == 288
    with monkeypatch.context() as upgraded:
        upgraded.setattr(torch, "__version__", type(torch.__version__)("99.0.0"))
        assert await cached(llama) == 0
    start = SteppingEngine.__init__

    def with_other_kernels(engine, *arguments):
        assert "kernels" in engine.identity
        engine.identity = {**engine.identity, "kernels": "others"}
        start(engine, *arguments)

    monkeypatch.setattr(SteppingEngine, "__init__", with_other_kernels)
    assert await cached(llama) == 0


async def test_probes_and_scored_prompts_stay_out(llama):
    prompt = random_tokens(LENGTH)
    async with pools(llama, prefill=1, decode=1, probe_seconds=0.05, tiers=HOST) as cluster:
        sink = cluster.workers[1]
        await until(lambda: metric(sink, "baton_probes_total", check="handoff", outcome="same"), period=0.02)
        await cluster.generate(request(prompt, 20, prompt_logprobs=1))
        await flush(*cluster.workers)
        for worker in cluster.workers:
            assert (worker._tiering.stores[0].used, counters(worker, "host").asked_tokens) == (0, 0)
        await cluster.generate(request(random_tokens(LENGTH, seed=1)))
        await flush(sink)
        assert sink._tiering.stores[0].used
        scored = await cluster.generate(request(random_tokens(LENGTH, seed=1), prompt_logprobs=1))
        assert scored.cached_tokens == 0 and scored.outputs[0].prompt_scores


@pytest.mark.parametrize("router_hears", [True, False])
async def test_what_a_wrong_worker_stored_does_not_come_back_after_a_restart(llama, tmp_path, router_hears):
    asked = request(random_tokens(LENGTH), 4, SEEDED)
    async with pools(llama, decode=1, probe_seconds=0.05, tiers=disk(tmp_path)) as cluster:
        (worker,) = cluster.workers
        await worker._prober.stop()
        change_weights(worker._engine)
        wrong = await cluster.generate(asked)
        await flush(worker)
        assert worker._tiering.stores[0].used
        if router_hears:
            worker._prober.on_wrong, witness = lambda: None, await cluster.add("decode")
        else:
            await cluster.routers.pop().close()
            witness = worker
        worker._prober.start()
        await until(lambda: witness._tiering.epoch)
    async with pools(llama, decode=1, tiers=disk(tmp_path)) as cluster:
        answer = await cluster.generate(asked)
    assert answer.cached_tokens == 0 and answer.bits != wrong.bits
    await assert_same_bits(llama, [(asked, answer)])


async def test_a_deployment_that_shares_the_folder_stops_using_a_wrong_workers_pages(llama, tmp_path):
    asked = request(random_tokens(LENGTH), 4, SEEDED)
    async with (
        pools(llama, decode=1, tiers=disk(tmp_path)) as ours,
        pools(llama, decode=1, tiers=disk(tmp_path)) as theirs,
    ):
        (worker,) = theirs.workers
        change_weights(worker._engine)
        wrong = await theirs.generate(asked)
        await flush(worker)
        worker._tiering.disown(0)
        await until(lambda: ours.routers[0]._epoch.number)
        answer = await ours.generate(asked)
    assert answer.cached_tokens == 0 and answer.bits != wrong.bits
