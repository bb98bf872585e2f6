"""Handoffs of DeepSeek-V4-Flash's real cache under vLLM's real scheduler, with steps scheduled ahead."""

import asyncio
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import pytest_asyncio

from tests.support.engines import Answer, random_tokens
from tests.support.v4_workers import ON_NEWEST, assert_answered, assert_right, greedy, turn, v4_pair
from tests.support.vllm_workers import needs_vllm
from tests.support.waiting import until
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Committed, PrefillJob
from transfer.rpc.tracing import PROBE_TENANT

pytestmark = [
    needs_vllm,
    pytest.mark.asyncio(loop_scope="module"),
    *([] if ON_NEWEST else [pytest.mark.full]),
]


@pytest_asyncio.fixture(
    scope="module", loop_scope="module", params=["nixl", pytest.param("grpc", marks=pytest.mark.full)]
)
async def pair(tmp_path_factory, request):
    async with v4_pair(tmp_path_factory.mktemp("flash"), request.param) as started:
        yield started


async def test_the_layout_covers_all_167_views_of_five_groups(pair):
    device, planes = pair.sink.device, pair.sink.engine.layout.planes
    assert (len(device.caches), len(device.groups)) == (167, 5)
    assert len({cache.untyped_storage().data_ptr() for cache in device.caches.values()}) == 1
    assert sorted((plane.role, plane.page_tokens, plane.lookback) for plane in planes) == [
        ("compressor", 4, 7),
        ("compressor", 8, 127),
        ("index_k", 256, None),
        ("kv", 256, None),
        ("window", 64, 127),
        ("window", 64, 127),
    ]
    assert sum(plane.page_bytes for plane in planes) == sum(cache[0].size for cache in device.bytes.values())


async def test_the_benchmark_of_page_checks_has_these_page_sizes(pair):
    from benchmarks.page_checks import FLASH

    def sizes(planes):
        total = Counter()
        for plane in planes:
            total[plane.role, plane.page_tokens, plane.lookback] += plane.page_bytes
        return total

    assert sizes(FLASH) == sizes(pair.sink.engine.layout.planes)


async def test_every_live_byte_reaches_the_right_block(pair):
    lengths = [2, 5, 9, 128, 129, 130, 192, 257, 258, 600]
    before = await pair.sink.metric("baton_prompt_tokens_total")
    await assert_right(pair, *(greedy(random_tokens(length)) for length in lengths))
    assert await pair.sink.metric("baton_prompt_tokens_total") - before == len(lengths)
    assert pair.sink.device.checked > 100e6
    assert pair.source.device.zeroed
    for role in ("kv", "index_k", "window", "compressor"):
        assert await pair.sink.metric("baton_transfer_bytes_total", plane=role)


async def test_the_check_sees_one_wrong_byte_in_any_plane(pair):
    """The control: with the handoff's guards left out, the replaced forward pass notices."""
    sink = pair.sink
    (shard,) = sink.engine.shards
    for plane in sink.engine.layout.planes:
        asked = greedy(random_tokens(140, seed=plane.name), 1)
        reservation = await sink.engine.reserve(asked)
        await shard.fence()
        tables = await pinned_prefill(pair.source.engine, asked.prompt[:-1])
        for name, empty in reservation.empty.items():
            data = bytearray(
                await pair.source.engine.shards[0].gather(name, [tables[name][i] for i in empty])
            )
            if name == plane.name:
                data[-plane.page_bytes] ^= 1
            await shard.scatter(name, list(empty.values()), bytes(data))
            pair.source.engine.pins[name].unpin(list(tables[name].values()))
        sink.engine.add(asked, Committed(reservation, 0))
        await sink.idle()
        assert len(sink.device.wrong) == 1, plane.name
        sink.device.wrong.clear()


async def pinned_prefill(engine, tokens):
    done = asyncio.get_running_loop().create_future()

    def on_progress(progress):
        if progress.length == len(tokens):
            for name, table in progress.tables.items():
                engine.pins[name].pin(list(table.values()))
            done.set_result(progress.tables)

    engine.prefill(
        PrefillJob("job", Prefix(tokens), 0, on_progress, lambda why: done.set_exception(OSError(why)))
    )
    return await done


async def test_a_next_turn_pulls_only_the_compressed_pages_that_the_sink_lacks(pair):
    start = random_tokens(257, seed=1)
    await assert_right(pair, greedy(start))
    before = await pair.sink.metric("baton_transfer_bytes_total", plane="index_k")
    await assert_right(pair, greedy(start + random_tokens(70)))
    (page_bytes,) = (plane.page_bytes for plane in pair.sink.engine.layout.planes if plane.role == "index_k")
    assert await pair.sink.metric("baton_transfer_bytes_total", plane="index_k") - before == page_bytes


@pytest.mark.parametrize(
    ("length", "count", "replayed"),
    [
        pytest.param(2810, 30, 30, id="the answer passes a resume point"),
        pytest.param(2760, 8, 8, id="the window at the prompt's resume point has slid out"),
        pytest.param(2810, 30, 0, id="the answer is not sent back", marks=pytest.mark.full),
    ],
)
async def test_a_next_turn_finds_its_prompt_cached_and_moves_nothing(
    pair, monkeypatch, length, count, replayed
):
    monkeypatch.setattr(pair.sink.worker._requests, "_min_handoff_tokens", 128)
    prompt = random_tokens(length, seed=length + replayed)
    first, first_bytes, _ = await turn(pair, prompt, count)
    prompt += [*first.tokens[:replayed], *random_tokens(20)]
    answer, moved, _ = await turn(pair, prompt)
    assert answer.cached_tokens == (length + replayed) // 256 * 256 >= 0.9 * len(prompt)
    assert first_bytes > 20e6 and moved == 0


async def test_a_long_next_turn_computes_and_moves_only_what_is_new(pair):
    layout, prompt = pair.sink.engine.layout, random_tokens(500, seed=14)
    prompt += [*(await turn(pair, prompt, 20))[0].tokens, *random_tokens(400)]
    answer, moved, computed = await turn(pair, prompt)
    # The fetch costs each worker one token.
    assert (answer.cached_tokens, computed) == (512, len(prompt) - 512 + 2)

    def lacking(length, hit):
        manifest = layout.manifest(length)
        return sum(p.page_bytes for p in layout.planes for i in manifest[p.name] if i >= hit // p.page_tokens)

    assert moved == lacking(513, hit=256) + lacking(len(prompt) - 1, hit=512)


@pytest.mark.full
async def test_an_answer_leaves_only_its_last_window_in_the_cache(pair):
    engine, prompt = pair.sink.engine, random_tokens(260, seed=15)
    tokens = prompt + (await pair.sink.ask(greedy(prompt, 520))).tokens
    hits = [length - 1 - engine.uncached(greedy(tokens[:length])) for length in (300, 600, 780)]
    assert hits == [256, 256, 768]
    assert pair.sink.device.wrong == []


async def test_a_sink_that_is_short_of_blocks_pulls_only_the_live_window(pair):
    engine, asked = pair.sink.engine, greedy(random_tokens(450, seed=16))
    pool = engine._scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - 45)
    answer = await pair.sink.ask(asked, pair.source)
    pool.free_blocks(taken)
    await assert_answered(pair, [asked], [answer])
    assert engine.uncached(asked) == 449


async def test_a_reservation_that_was_not_filled_leaves_no_window_in_the_cache(pair):
    engine, asked = pair.sink.engine, greedy(random_tokens(450, seed=19))
    for _ in range(2):
        reservation = await engine.reserve(asked)
        engine.release(reservation)
        assert {plane: sorted(table) for plane, table in reservation.empty.items()} == {
            plane: list(indexes) for plane, indexes in engine.layout.manifest(449).items()
        }


async def test_a_sink_without_a_prefix_cache_pulls_only_the_live_window(pair, monkeypatch):
    monkeypatch.setattr(pair.sink.engine._scheduler.kv_cache_manager, "enable_caching", False)
    _, moved, _ = await turn(pair, random_tokens(400, seed=18))
    assert moved == sum(plane.page_bytes * len(plane.span(399)) for plane in pair.sink.engine.layout.planes)


async def test_a_page_of_each_plane_is_one_descriptor(pair):
    await assert_right(pair, greedy(random_tokens(9, seed=17)))
    (shard,) = pair.sink.device.connector._rank._shards
    if not shard._agent:
        pytest.skip("gRPC has no descriptors")
    (link,) = shard._agent._peers.values()
    manifest = pair.sink.engine.layout.manifest(100_000)
    posted = sum(len(link.theirs.rows(plane, [1] * len(indexes))[1]) for plane, indexes in manifest.items())
    assert posted == sum(map(len, manifest.values())) < 850


async def test_the_keys_of_the_prefix_cache_tell_apart_what_vllms_own_do(pair):
    engine, tokens = pair.sink.engine, random_tokens(100)
    prompts = [
        tokens,
        tokens[:64],
        *([*tokens[:at], tokens[at] ^ 1, *tokens[at + 1 :]] for at in range(28, 38)),
    ]
    ours, theirs = [], []
    for asked in (*map(greedy, prompts), replace(greedy(tokens), salt=b"another tenant")):
        native = engine._request_sequence(asked).native
        ours += native.block_hashes
        native.block_hashes = []
        theirs += engine._executor._core.request_block_hasher(native)
    assert list(map(ours.index, ours)) == list(map(theirs.index, theirs))


async def test_the_source_fetches_every_plane_of_what_the_sink_holds(pair):
    start = random_tokens(300, seed=6)
    await pair.sink.ask(greedy(start))
    before = await pair.source.metric("baton_prompt_tokens_total")
    await assert_right(pair, greedy(start + random_tokens(70)))
    # It runs one token on the fetched blocks, to cache them.
    assert await pair.source.metric("baton_prompt_tokens_total") - before == 369 - 256 + 1


async def test_a_sequence_moves_with_its_next_step_in_flight(pair):
    asked = greedy(random_tokens(260, seed=7), 1000)
    async with pair.source.stopped(asked, after=3) as begun:
        moved = replace(asked, max_tokens=len(begun.tokens) + 2, generated=begun.tokens, moved=True)
        before = await pair.sink.metric("baton_prompt_tokens_total")
        rest = await pair.sink.ask(moved, pair.source)
    assert await pair.sink.metric("baton_prompt_tokens_total") - before == 1
    await assert_answered(pair, [moved], [Answer(begun.outputs + rest.outputs)])


async def test_a_reservation_that_proves_all_cached_takes_no_new_block(pair):
    asked = greedy(random_tokens(257, seed=2))
    await assert_right(pair, asked)
    engine = pair.sink.engine
    for end in (engine.release, lambda reservation: engine.add(asked, Committed(reservation, 256))):
        reservation = await engine.reserve(asked)
        assert not any(reservation.empty.values())
        assert all(reservation.hits.values())
        end(reservation)
        assert await pair.sink.idle() == pair.sink.blocks
    assert pair.sink.device.wrong == []


async def test_no_read_starts_before_a_queued_step_has_ended(pair):
    """That step zeroes the reserved blocks, as vLLM's kernels may do on behalf of their last user."""
    device, gate = pair.sink.device, threading.Event()

    def late_zeroing(plan):
        device.before_step = lambda plan: None
        gate.wait()
        for block in range(pair.sink.blocks + 1):
            device.zero(block)

    async def open_gate():
        await pair.source.until(lambda status: status.pages.pinned and not status.running)
        # Time enough for an unfenced handoff to commit.
        await asyncio.sleep(1)
        moved = await pair.sink.metric("baton_transfer_bytes_total")
        gate.set()
        assert moved == before

    before = await pair.sink.metric("baton_transfer_bytes_total")
    device.before_step = late_zeroing
    await asyncio.gather(assert_right(pair, greedy(random_tokens(50, seed=3))), open_gate())


async def test_an_idle_engine_keeps_quarantined_blocks_until_their_release(pair):
    engine, asked = pair.sink.engine, greedy(random_tokens(300, seed=4))
    reservation = await engine.reserve(asked)
    pages = {page for table in reservation.empty.values() for page in table.values()}
    engine.quarantine(reservation)
    retry = await engine.reserve(asked)
    assert pages.isdisjoint(page for table in retry.empty.values() for page in table.values())
    engine.release(retry)
    assert (engine.stats().pages.quarantined, engine.stats().pages.live) == (len(pages), 0)
    engine.release(reservation)
    assert (engine.stats().pages.quarantined, engine.stats().pages.live) == (0, 0)
    assert engine.uncached(asked) == 299


async def test_a_block_that_is_filled_again_has_a_new_generation(pair):
    engine, seen = pair.source.engine, {}
    for seed in range(3):
        tables = await pinned_prefill(engine, random_tokens(20, seed=seed))
        for name, table in tables.items():
            pages = list(table.values())
            for page, generation in zip(pages, engine.pins[name].generations(pages), strict=True):
                assert seen.setdefault((page, generation), seed) == seed
            engine.pins[name].unpin(pages)
        await pair.source.idle()
    assert len({page for page, _ in seen}) < len(seen)


async def flip_hit(worker, prompt, plane):
    """Flip a bit in the last block of a plane that a prompt would hit."""
    engine = worker.engine
    await until(lambda: not engine.seals.busy)
    groups = engine._scheduler.kv_cache_manager.get_computed_blocks(
        engine._request_sequence(greedy(prompt)).native
    )[0].blocks
    await flip(engine, plane, groups[engine._adapter._cache.groups[plane.name]][-1].block_id)


async def flip(engine, plane, page):
    data = bytearray(await engine.shards[0].gather(plane.name, [page]))
    data[-plane.page_bytes] ^= 1
    await engine.shards[0].scatter(plane.name, [page], bytes(data))


async def test_damage_at_rest_in_any_plane_is_found_and_nothing_computed_from_it_is_used(pair):
    """The replaced forward pass writes the right bytes whatever it reads, so the cache hits tell."""
    sink, stem = pair.sink, random_tokens(257, seed=8)
    await sink.ask(greedy(stem))
    for plane in sink.engine.layout.planes:
        before = await sink.metric("baton_damaged_pages_total")
        await flip_hit(sink, stem, plane)
        asked = greedy([*stem, *random_tokens(3, plane.name)], 3)
        answer = await sink.ask(asked)
        assert answer.cached_tokens == 0, plane.name
        assert await sink.metric("baton_damaged_pages_total") == before + 1
        await sink.idle()
        sink.device.wrong.clear()
        await assert_answered(pair, [asked], [answer])
    assert (await sink.ask(greedy(stem))).cached_tokens == 256


async def test_a_reservation_whose_hit_proves_damaged_starts_anew_and_a_bystander_goes_on(pair):
    sink, stem = pair.sink, random_tokens(257, seed=9)
    await sink.ask(greedy(stem))
    reservation = await sink.engine.reserve(reserved := greedy([*stem, *random_tokens(9)], 1))
    await flip_hit(sink, stem, next(plane for plane in sink.engine.layout.planes if plane.role == "kv"))
    before = await sink.metric("baton_prompt_tokens_total")
    asked = [greedy(random_tokens(20, seed=10), 30), greedy(stem)]
    answers = await asyncio.gather(*map(sink.ask, asked))
    # Each prompt once, so the bystander did not start anew.
    assert await sink.metric("baton_prompt_tokens_total") - before == 20 + 257
    sink.device.wrong.clear()
    sink.engine.add(reserved, Committed(reservation, 256))
    await assert_answered(pair, asked, answers)


async def test_a_job_whose_block_is_damaged_between_its_steps_does_not_finish(pair, monkeypatch):
    engine, tokens, lengths, failures = pair.source.engine, random_tokens(1400, seed=12), [], []
    launch = engine._launch

    async def damage_first():
        if lengths and lengths[-1] >= 512:
            monkeypatch.undo()
            plane = next(plane for plane in engine.layout.planes if plane.role == "kv")
            (job,) = engine._adapter.sequences.values()
            await until(lambda: not engine.seals.busy)
            await flip(engine, plane, engine._adapter.tables(job, 256)[plane.name][0])
        return await launch()

    monkeypatch.setattr(engine, "_launch", damage_first)
    engine.prefill(
        PrefillJob("j", Prefix(tokens), 0, lambda got: lengths.append(got.length), failures.append)
    )
    await until(lambda: failures or len(tokens) in lengths)
    await pair.source.idle()
    pair.source.device.wrong.clear()
    assert len(tokens) not in lengths and "damaged" in failures[0].detail


async def test_a_probe_takes_the_first_place_that_comes_free(pair, monkeypatch):
    engine, ended, deliver = pair.sink.engine, [], pair.sink.engine._table.add_output

    def note(output):
        if output.finish:
            ended.append(output.request_id)
        deliver(output)

    monkeypatch.setattr(engine._table, "add_output", note)
    monkeypatch.setattr(engine._scheduler, "max_num_active_reqs", 1)
    for tenant in "abc":
        engine.add(replace(greedy([5, 6, 7]), tenant=tenant))
    engine.add(asked := replace(greedy(random_tokens(20)), tenant=PROBE_TENANT))
    await until(lambda: len(ended) == 4)
    assert ended[0] == asked.id


async def test_a_hit_on_a_block_with_no_seal_is_logged(pair, caplog):
    asked = greedy(random_tokens(257, seed=13))
    await pair.sink.ask(asked)
    await pair.sink.ask(asked)
    assert "had no digest" not in caplog.text
    await until(lambda: not pair.sink.engine.seals.busy)
    for records in pair.sink.engine.seals._records.values():
        records.generations[:] = -1
    await pair.sink.ask(asked)
    assert "had no digest" in caplog.text
    pair.sink.engine._scheduler.reset_prefix_cache()


@pytest.mark.parametrize("length", [250, 300])
async def test_every_cached_block_is_sealed(pair, length, monkeypatch):
    await assert_right(pair, greedy(random_tokens(length, seed=length), 12))
    # vLLM caches up to a multiple of 256 tokens, so with short steps a block is cached long after it filled.
    monkeypatch.setattr(pair.sink.engine._scheduler, "max_num_scheduled_tokens", 16)
    await pair.sink.ask(greedy(random_tokens(length, seed=length + 1), 12))
    for worker in (pair.source, pair.sink):
        engine = worker.engine
        blocks = engine._scheduler.kv_cache_manager.block_pool.blocks
        cached = np.array([block.block_id for block in blocks if block.block_hash is not None], dtype=int)
        assert len(cached) or (worker is pair.source and length < 256)
        assert np.any([records.has(cached) for records in engine.seals._records.values()], axis=0).all()


async def test_more_than_fits_at_mixed_priorities_is_still_right(pair):
    asked = [replace(greedy(random_tokens(150 + 37 * i, seed=5), 12), priority=-i % 3) for i in range(10)]
    await assert_right(pair, *asked)
