"""Handoffs over real gRPC and real NIXL, between two ends in this process."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

from tests.support.pattern import LAYOUT, PatternEngine, node
from tests.support.waiting import until
from transfer.handoff.handoffs import DAMAGED_LIMIT
from transfer.handoff.peer import HandoffFailed
from transfer.pages.layout import Layout
from transfer.protocol.messages import Cause
from transfer.rpc.tracing import Origin

TOKENS = list(range(100, 137))


@pytest.fixture(params=["nixl", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
async def pair(transport):
    async with node(transport=transport) as source, node(transport=transport) as sink:
        yield source, sink
        await until(lambda: source.engine.is_idle() and sink.engine.is_idle())


def intercept(shard, transport, before=None, after=None):
    """Run coroutines around each write that a transport makes into the shard's pages."""
    name = "read" if transport == "nixl" else "scatter"
    real = getattr(shard, name)

    async def write(*args):
        plane, pages = (args[1], args[3]) if transport == "nixl" else args[:2]
        if before:
            await before(plane, pages)
        await real(*args)
        if after:
            await after(plane, pages)

    setattr(shard, name, write)


def damage(sink, transport, name):
    async def flip(plane, pages):
        if plane == name:
            sink.engine.stores[-1].segments[plane][-1][pages[-1], -1] ^= 1

    intercept(sink.shards[-1], transport, after=flip)


async def cause_of(pull):
    with pytest.raises(HandoffFailed) as failure:
        await pull
    return failure.value.cause


async def test_every_plane_arrives_at_every_length(pair, transport):
    source, sink = pair
    for length in range(1, 27):
        await sink.fetch(source.address, TOKENS[:length])
    for plane in LAYOUT.planes:
        pages = sum(len(LAYOUT.manifest(length)[plane.name]) for length in range(1, 27))
        moved = sink.metric("baton_transfer_bytes_total", plane=plane.role, transport=transport)
        assert moved == pages * plane.page_bytes


async def test_strided_views_and_several_ranks(transport):
    def engine():
        return PatternEngine(ranks=2, strided=True)

    async with node(engine(), transport=transport) as source, node(engine(), transport=transport) as sink:
        await sink.fetch(source.address, TOKENS)
        damage(sink, transport, "index")
        assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.DAMAGED


async def test_many_at_once_through_reused_pages(pair):
    source, sink = pair
    await asyncio.gather(*(sink.fetch(source.address, [n] * (n + 1)) for n in range(40)))


async def test_a_commit_reports_the_sources_cache_hit(pair):
    source, sink = pair
    committed = await sink.pull(source.address, TOKENS)
    sink.engine.release(committed.reservation)
    assert committed.cached_tokens == 3


async def test_pages_travel_while_the_next_chunk_is_computed(pair, transport):
    source, sink = pair

    def moved(role):
        return sink.metric("baton_transfer_bytes_total", plane=role, transport=transport)

    async def wait_for_earlier_chunks(length):
        await until(lambda: moved("kv") == (length - 1) // 8 * 2 * 512)
        assert moved("window") == 0

    source.engine.before_chunk = wait_for_earlier_chunks
    await asyncio.wait_for(sink.fetch(source.address, TOKENS), 30)


@pytest.mark.parametrize("plane", [plane.name for plane in LAYOUT.planes])
async def test_a_bit_flipped_in_flight_is_caught(pair, transport, plane):
    source, sink = pair
    damage(sink, transport, plane)
    with pytest.raises(HandoffFailed, match=f"damaged: .* of plane {plane} "):
        await sink.pull(source.address, TOKENS)


async def test_a_source_that_keeps_failing_digests_asks_for_a_restart(pair, transport):
    source, sink = pair
    damage(sink, transport, "kv")
    for _ in range(DAMAGED_LIMIT):
        assert source.handoffs.health_problem is None
        assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.DAMAGED
    await until(lambda: source.handoffs.health_problem)
    assert sink.handoffs.health_problem is None
    async with node(transport=transport) as other:
        assert await cause_of(sink.pull(other.address, TOKENS)) is Cause.DAMAGED
    assert "several sources" in sink.handoffs.health_problem


async def test_a_cancel_at_any_moment_frees_both_ends(pair):
    source, sink = pair
    cancelled = 0
    for rounds in range(10_000):
        task = asyncio.create_task(sink.fetch(source.address, TOKENS[:12]))
        for _ in range(rounds * rounds // 8):
            await asyncio.sleep(0)
        if not task.cancel():
            await task
            break
        cancelled += 1
        await asyncio.wait([task])
        await until(lambda: source.engine.is_idle() and sink.engine.is_idle())
    assert cancelled > 3


async def test_pages_stay_in_quarantine_until_a_late_write_has_landed(pair, transport):
    source, sink = pair
    writing, go_on = asyncio.Event(), asyncio.Event()

    async def hold(plane, pages):
        writing.set()
        await go_on.wait()

    intercept(sink.shards[0], transport, before=hold)
    task = asyncio.create_task(sink.pull(source.address, TOKENS))
    await writing.wait()
    task.cancel()
    await until(source.engine.is_idle)
    assert sink.engine.counts().quarantined == sum(map(len, LAYOUT.manifest(len(TOKENS)).values()))
    go_on.set()


async def test_reads_that_hang_time_out_and_cannot_fill_the_pool(transport):
    async with node(transport=transport) as source, node(transport=transport, silence_seconds=1) as sink:
        await sink.fetch(source.address, TOKENS)
        go_on = asyncio.Event()
        intercept(sink.shards[0], transport, before=lambda plane, pages: go_on.wait())
        causes = await asyncio.gather(*(cause_of(sink.pull(source.address, TOKENS)) for _ in range(10)))
        assert Cause.SILENT in causes
        assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.BUSY
        assert 0 < sink.engine.pins["kv"].counts().quarantined <= 32
        assert sink.handoffs.health_problem is None
        go_on.set()
        await until(sink.engine.is_idle)
        await sink.fetch(source.address, TOKENS)


async def test_a_read_that_hangs_times_out_while_later_ones_go_on():
    async with node(transport="grpc") as source, node(transport="grpc", silence_seconds=1) as sink:
        holds = [hold := asyncio.Event()]
        intercept(sink.shards[0], "grpc", lambda *_: holds.pop().wait() if holds else asyncio.sleep(0))
        hung = asyncio.create_task(cause_of(sink.pull(source.address, TOKENS[:5])))
        await until(lambda: not holds)
        async with asyncio.timeout(20):
            while not hung.done():
                with suppress(HandoffFailed):  # The time-out closes the connection that they share.
                    await sink.fetch(source.address, TOKENS[:5])
        assert await hung is Cause.SILENT
        hold.set()


async def test_a_read_may_wait_long_behind_others_that_end():
    async with node(transport="grpc") as source, node(transport="grpc", silence_seconds=2) as sink:
        link = asyncio.Lock()

        async def one_at_a_time(plane, pages):
            async with link:
                await asyncio.sleep(0.25)

        intercept(sink.shards[0], "grpc", one_at_a_time)
        await asyncio.gather(*(sink.fetch(source.address, [n, n]) for n in range(5)))


async def test_a_full_quarantine_asks_for_a_restart():
    async with node(transport="grpc") as source, node(transport="grpc", silence_seconds=1) as sink:
        intercept(sink.shards[0], "grpc", before=lambda plane, pages: asyncio.Future())
        assert await cause_of(sink.pull(source.address, [7] * 200)) is Cause.SILENT
        await until(lambda: sink.handoffs.health_problem)
        assert "quarantine" in sink.handoffs.health_problem


async def test_any_quarantine_that_outlasts_its_deadline_asks_for_a_restart():
    settings = {"transport": "grpc", "silence_seconds": 1, "quarantine_seconds": 0.1}
    async with node(transport="grpc") as source, node(**settings) as sink:
        intercept(sink.shards[0], "grpc", before=lambda plane, pages: asyncio.Future())
        assert await cause_of(sink.pull(source.address, TOKENS[:5])) is Cause.SILENT
        await asyncio.sleep(0.2)
        assert "in quarantine for over 0.1 s" in (sink.handoffs.health_problem or "")


async def test_a_nixl_connection_that_hangs_is_given_up_and_undone():
    async with node(transport="nixl") as source, node(transport="nixl", silence_seconds=1) as sink:
        late, undone = asyncio.Future(), []
        sink.shards[0].connect, sink.shards[0].disconnect = lambda peer: late, undone.append
        async with asyncio.timeout(20):
            assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.UNREACHABLE
        late.set_result(None)
        await until(lambda: undone)


async def test_a_source_lets_priority_pass_only_its_own_tenant():
    async with (
        node(transport="grpc", peer_share=0.01) as source,
        node(PatternEngine(size=512), transport="grpc") as sink,
    ):
        go_on, order, pulls = asyncio.Event(), [], []
        source.engine.before_chunk = lambda length: go_on.wait()

        async def pull(tenant, priority):
            reserve = partial(sink.engine.reserve, TOKENS)
            await sink.handoffs.pull(source.address, len(TOKENS), reserve, priority, Origin(tenant=tenant))
            order.append((tenant, priority))

        for arrival in ("c", 0), ("b", 0), ("a", 0), ("a", -9):
            pulls.append(asyncio.create_task(pull(*arrival)))
            await until(lambda: source.handoffs.leases == len(pulls))
        go_on.set()
        await asyncio.gather(*pulls)
        assert order == [("c", 0), ("b", 0), ("a", -9), ("a", 0)]


async def test_a_slow_sink_cannot_use_up_a_source(transport):
    async with (
        node(transport=transport) as source,
        node(PatternEngine(size=512), transport=transport) as slow,
        node(transport=transport) as other,
    ):
        go_on = asyncio.Event()
        intercept(slow.shards[0], transport, before=lambda plane, pages: go_on.wait())
        pulls = asyncio.gather(*(slow.fetch(source.address, [n, *TOKENS]) for n in range(12)))
        await until(lambda: source.handoffs.leases == 12 and source.engine.pins["kv"].counts().pinned == 30)
        await other.fetch(source.address, TOKENS)
        assert source.engine.pins["kv"].counts().pinned == 30
        go_on.set()
        await pulls


async def test_a_lease_that_lapses_during_a_read_is_not_committed(transport):
    async with node(transport=transport, lease_seconds=0.3) as source, node(transport=transport) as sink:
        intercept(sink.shards[0], transport, before=lambda plane, pages: until(source.engine.is_idle))
        assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.LAPSED
        await until(sink.engine.is_idle)


async def test_heartbeats_keep_a_slow_source_but_not_a_hung_one():
    async with (
        node(transport="grpc", silence_seconds=0.3) as source,
        node(transport="grpc", silence_seconds=1.5) as sink,
    ):
        source.engine.before_chunk = lambda length: asyncio.sleep(2)
        await sink.fetch(source.address, TOKENS[:5])
        source.engine.before_chunk = lambda length: asyncio.Future()
        pull = asyncio.create_task(cause_of(sink.pull(source.address, TOKENS)))
        await until(lambda: source.handoffs.leases)
        source.working = False
        assert await pull is Cause.FAILED
        assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.FAILED
        await until(lambda: source.engine.is_idle() and sink.engine.is_idle())


async def test_a_source_without_pages_says_busy():
    async with node(PatternEngine(size=4), transport="grpc") as source, node(transport="grpc") as sink:
        assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.BUSY
        assert sink.engine.is_idle()


async def test_a_source_that_has_gone_is_unreachable(transport):
    async with node(transport=transport) as sink:
        async with node(transport=transport) as source:
            await sink.fetch(source.address, TOKENS)
        for _ in range(2):
            assert await cause_of(sink.pull(source.address, TOKENS)) is Cause.UNREACHABLE
        assert sink.engine.is_idle()


async def test_a_refusal_names_the_field_that_differs():
    layout = Layout(tuple(replace(p, format="fp8") if p.name == "index" else p for p in LAYOUT.planes))
    async with node(PatternEngine(layout), transport="grpc") as source, node(transport="grpc") as sink:
        with pytest.raises(
            HandoffFailed, match=r"index\.format is 'pattern' on the sink and 'fp8' on the source"
        ):
            await sink.pull(source.address, TOKENS)


@pytest.mark.parametrize(("offered", "chosen"), [("auto", "nixl (same host"), ("grpc", "grpc (NIXL is not")])
async def test_the_transport_is_chosen_and_logged_once_for_each_pair(caplog, offered, chosen):
    caplog.set_level(logging.INFO, "transfer")
    async with node(transport=offered) as source, node() as sink:
        await asyncio.gather(*(sink.fetch(source.address, TOKENS) for _ in range(3)))
    assert caplog.text.count(f"at {source.address} over {chosen}") == 1
