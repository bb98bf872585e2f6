"""What happens to a write or a load while pages change, a tier hangs or a client leaves."""

import asyncio
import threading
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from tests.support.damage import cached_page, flip
from tests.support.deepseek import write_variant
from tests.support.engines import random_tokens, request
from tests.support.pools import metric, pools
from tests.support.tiered import HOST, ROOMY, SEEDED, disk, flush
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import until
from transfer.tiers import loader, saver
from transfer.tiers.mover import Mover

PROMPT, OTHERS = random_tokens(200), [random_tokens(230, seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@asynccontextmanager
async def serving(model, **settings):
    settings = {"cache_tokens": 256, "max_length": 240, "tiers": HOST} | settings
    async with pools(model, decode=1, deterministic=True, **settings) as cluster:
        worker = cluster.workers[0]

        def ask(prompt=PROMPT):
            return cluster.generate(request(prompt, 4, SEEDED))

        async def evict():
            for other in OTHERS:
                await ask(other)
                await flush(worker)

        store = worker._tiering.stores[0]
        yield SimpleNamespace(
            cluster=cluster, worker=worker, engine=worker._engine, store=store, ask=ask, evict=evict
        )
        await cluster.wait_idle()


def before_first_copy(monkeypatch):
    """The first write stops before it copies, until the second event is set."""
    reached, go, copy = asyncio.Event(), asyncio.Event(), Mover.copy

    async def late_copy(mover, piece):
        reached.set()
        await go.wait()
        return await copy(mover, piece)

    monkeypatch.setattr(Mover, "copy", late_copy)
    return reached, go


def hang(store, method):
    """Calls of a store's method wait until the second event is set."""
    reached, go, work = threading.Event(), threading.Event(), getattr(store, method)

    def late(*arguments):
        reached.set()
        go.wait(60)
        return work(*arguments)

    setattr(store, method, late)
    return reached, go


async def test_a_late_write_holds_up_no_request_and_stores_no_page_that_was_reused(llama, monkeypatch):
    async with serving(llama) as served:
        reached, go = before_first_copy(monkeypatch)
        right = await served.ask()
        await reached.wait()
        await served.ask(OTHERS[0])
        go.set()
        await flush(served.worker)
        assert metric(served.worker, "baton_tier_dropped_writes_total") == 1
        again = await served.ask()
        assert (again.bits, again.cached_tokens) == (right.bits, 16)
        assert metric(served.worker, "baton_tier_faults_total") == 0


async def test_a_page_that_is_damaged_while_it_is_copied_is_not_used(llama, monkeypatch):
    async with serving(llama) as served:
        reached, go = before_first_copy(monkeypatch)
        right = await served.ask()
        await reached.wait()
        page = cached_page(served.engine, PROMPT, "kv", 5)
        await flip(served.engine, "kv", page)
        go.set()
        await flush(served.worker)
        await served.evict()
        again = await served.ask()
        assert (again.bits, again.cached_tokens) == (right.bits, 0)
        assert metric(served.worker, "baton_tier_faults_total", tier="host", kind="damaged") == 1


async def test_pages_that_were_computed_from_a_damaged_one_are_not_stored(llama):
    """The tier has a good copy of the damaged page, so no later check would tell."""
    async with serving(llama) as served:
        engine, owed = served.engine, []
        await served.ask(PROMPT[:100])
        await flush(served.worker)
        save, engine.on_cached, compute = engine.on_cached, owed.append, engine._compute

        async def damage_after_the_hit(work):
            if not owed and all(chunk.start > 96 for chunk in work.values()):
                owed.append(await flip(engine, "kv", cached_page(engine, PROMPT, "kv", 2)))
            return await compute(work)

        engine._compute = damage_after_the_hit
        engine._scheduler._chunk_tokens = 32
        wrong = await served.ask()
        engine.on_cached, engine._compute = save, compute
        save(owed[-1])
        await flush(served.worker)
        await served.evict()
        again = await served.ask()
        assert again.cached_tokens == 96 and again.bits != wrong.bits
        assert metric(served.worker, "baton_damaged_pages_total") == 1


async def test_one_check_serves_both_tiers_and_lets_others_in_between(llama, tmp_path, monkeypatch):
    async with serving(llama, tiers=disk(tmp_path, host_bytes=ROOMY)) as served:
        engine, owed, checked = served.engine, [], []
        save, engine.on_cached, damaged = engine.on_cached, owed.append, engine.seals.damaged
        await served.ask()
        monkeypatch.setattr(saver, "_CHECK_BYTES", 5 * engine.layout["kv"].page_bytes)
        engine.seals.damaged = lambda pages: checked.append(len(pages["kv"])) or damaged(pages)
        save(owed[-1])
        await flush(served.worker)
        assert checked == [5, 5, 2] and all(store.used for store in served.worker._tiering.stores)


async def test_only_so_many_writes_wait(llama, monkeypatch):
    monkeypatch.setattr(saver, "MOST_WAITING", 2)
    async with serving(llama, cache_tokens=1024) as served:
        _, go = before_first_copy(monkeypatch)
        for seed in range(6):
            await served.ask(random_tokens(40, seed))
        assert metric(served.worker, "baton_tier_dropped_writes_total") == 4
        go.set()


async def test_a_cancelled_load_keeps_its_pages_until_the_read_has_ended(llama):
    async with serving(llama) as served:
        right = await served.ask()
        await flush(served.worker)
        await served.evict()
        reached, go = hang(served.store, "read")
        with closing(served.cluster.start(request(PROMPT))) as stream:
            waiting = asyncio.ensure_future(anext(stream))
            await until(reached.is_set)
            waiting.cancel()
        await until(lambda: served.worker.status().pages.quarantined)
        go.set()
        await served.cluster.wait_idle()
        again = await served.ask()
        assert (again.bits, again.cached_tokens) == (right.bits, 192)


@pytest.mark.parametrize("method", ["find", "read"])
async def test_a_tier_that_hangs_is_passed_over_until_it_answers(llama, method, monkeypatch, caplog):
    async with serving(llama, cache_tokens=512) as served:
        right = await served.ask()
        await flush(served.worker)
        await served.evict()
        await served.ask(random_tokens(230, 3))
        _, go = hang(served.store, method)
        monkeypatch.setattr(loader, "STALL_SECONDS", 0.1)
        again = await served.ask()
        monkeypatch.setattr(loader, "STALL_SECONDS", 60)
        assert (again.bits, again.cached_tokens) == (right.bits, 0)
        assert (await served.ask(OTHERS[0])).cached_tokens < 224
        assert len([line for line in caplog.messages if "has not answered" in line]) == 1
        assert metric(served.worker, "baton_tier_faults_total", kind="stalled") == 1
        go.set()
        await until(lambda: not served.worker._tiering._loader._stalled)
        assert (await served.ask(OTHERS[1])).cached_tokens == 224


@pytest.mark.full
@pytest.mark.parametrize("staged", [False, True], ids=["in place", "staged as for a GPU"])
async def test_damage_to_any_plane_of_v4_voids_the_whole_load(tmp_path, staged, monkeypatch):
    if staged:
        start = Mover.__init__
        monkeypatch.setattr(
            Mover, "__init__", lambda m, *a, **k: start(m, *a, **k) or setattr(m, "_host_store", None)
        )
    async with serving(write_variant("v4", tmp_path)) as served:
        engine, store = served.engine, served.store
        right = await served.ask()
        growing = [plane for plane in engine.layout.planes if not plane.slides]
        sliding = [plane for plane in engine.layout.planes if plane.lookback]
        for number, plane in enumerate([*growing, *sliding]):
            await flush(served.worker)
            for pool in engine.pins.values():
                pool.release(pool.allocate(pool.available))
            before = (sliding if plane.slides else growing)[: number - plane.slides * len(growing)]
            offset = sum(len(each.span(128)) * each.page_bytes for each in before)
            (record,) = (e.record for at, e in store._entries.items() if at.is_window == plane.slides)
            record.handle[offset] ^= 1
            again = await served.ask()
            assert (again.bits, again.cached_tokens) == (right.bits, 0), plane.name
            assert metric(served.worker, "baton_tier_faults_total") == number + 1
        await flush(served.worker)
        for pool in engine.pins.values():
            pool.release(pool.allocate(pool.available))
        again = await served.ask()
        assert (again.bits, again.cached_tokens) == (right.bits, 128)
