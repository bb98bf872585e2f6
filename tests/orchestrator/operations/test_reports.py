"""Replicas that share nothing but the head's store, as on several hosts."""

import random
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import orjson
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge

from orchestrator.api.metrics import TokenMetrics
from orchestrator.operations import reports
from orchestrator.operations.history import STEP_SECONDS
from orchestrator.operations.inspector import Inspector
from orchestrator.operations.recorder import Recorder
from orchestrator.operations.reports import GONE_SECONDS, SILENT_SECONDS, WINDOW_SECONDS, Report, Reporter
from transfer.rpc.credentials import THIS_PROCESS


class Store(dict):
    put = dict.__setitem__

    def delete(self, key):
        self.pop(key, None)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time() // STEP_SECONDS * STEP_SECONDS + STEP_SECONDS)
    monkeypatch.setattr(time, "time", lambda: clock.now)
    return clock


class Router:
    def __init__(self, name, store, listed=("a", "b")):
        registry, self.tokens = CollectorRegistry(auto_describe=True), TokenMetrics()
        registry.register(self.tokens)
        self.requests = Counter("baton_requests", "", ["api", "status"], registry=registry)
        self.queued = Gauge("baton_requests_queued", "", ["role"], registry=registry).labels("decode")
        self.keys_file_broken = Gauge("baton_keys_file_broken", "", registry=registry)
        blank = Report(name, "router", started_at=time.time())
        self.reporter = Reporter(store, Recorder(blank, registry, self.tokens).measure)
        self.inspector = Inspector(THIS_PROCESS, self.reporter.read)
        self.inspector.routers = listed

    def answer(self, first_token, *gaps, status=200):
        self.requests.labels("chat", status).inc()
        self.tokens.count_first(first_token)
        for gap in gaps:
            self.tokens.count_later(gap)

    async def seen(self):
        return (await self.inspector.overview()).as_json({})


def worker(store, name, handoffs, problem=""):
    report = Report(name, "decode", "r1", "node-7", totals={"handoffs committed": handoffs}, problem=problem)
    return Reporter(store, lambda: report)


async def test_any_router_gives_the_history_of_all_and_so_does_one_that_starts_later(clock):
    store = Store()
    a, b = Router("a", store), Router("b", store)
    for status, router in ((200, a), (503, b), (429, a), (400, b), (499, a)):
        router.answer(0.2, 0.01, 0.01, status=status)
        await router.reporter.post()
        clock.now += STEP_SECONDS
    first, *others = [(await each.seen())["history"] for each in (a, b, Router("c", store))]
    assert others == [first, first]
    kinds = ("requests", "answered", "failed", "refused", "invalid", "hung_up", "output_tokens")
    assert [first["window"][kind] for kind in kinds] == [5, 1, 1, 1, 1, 1, 15]
    assert [step["failed"] for step in first["steps"]] == [0, 1, 0, 0, 0, 0]
    assert [step["tokens_a_second"] for step in first["steps"]] == [0.3] * 5 + [None]


async def test_figures_leave_the_last_minute_and_then_the_window_but_not_the_totals(clock):
    router, found = Router("a", Store()), []
    router.answer(1, status=500)
    for seconds in (0, 60, 10, WINDOW_SECONDS - 70, 10):
        clock.now += seconds
        seen = await router.seen()
        found.append((seen["history"]["last_minute"]["failed"], seen["history"]["window"]["failed"]))
    assert found == [(1, 1), (1, 1), (0, 1), (0, 1), (0, 0)]
    assert seen["first_token"]["tokens"] == 1 and (await router.reporter.read()).reports["a"].steps == []


@pytest.mark.parametrize("seed", range(20))
async def test_percentiles_are_within_a_tenth_of_the_true_ones(seed):
    chosen, router = random.Random(seed), Router("a", Store())
    times = sorted(10 ** chosen.uniform(-3.9, 2.9) for _ in range(chosen.choice([1, 10, 500])))
    for each in times:
        router.answer(each)
    true = {f"p{rank}": times[-(-rank * len(times) // 100) - 1] for rank in (50, 90, 99)}
    assert (await router.seen())["history"]["window"]["first_token"] == pytest.approx(true, rel=0.1)


async def test_the_queue_of_a_router_that_hangs_stops_counting_and_it_is_named(clock):
    store = Store()
    a, b = Router("a", store), Router("b", store)
    a.queued.set(3)
    b.queued.set(40)
    await b.reporter.post()
    assert (await a.seen())["queued"]["decode"] == 43
    clock.now += SILENT_SECONDS
    seen = await a.seen()
    assert (seen["queued"]["decode"], seen["history"]["window"]["peak_queued"]) == (3, 43)
    assert [row["state"] for row in seen["routers"]] == ["ready", "unresponsive"]


async def test_a_router_whose_clock_is_behind_counts_for_as_long_as_it_reports(clock):
    store = Store()
    a, b = Router("a", store), Router("b", store)
    b.queued.set(40)
    for _ in range(2):
        clock.now -= 100
        await b.reporter.post()
        clock.now += 101
        seen = await a.seen()
    assert (seen["queued"]["decode"], seen["lost"]) == (40, [])


async def test_totals_stay_when_workers_go_and_only_those_not_scaled_away_are_lost(clock):
    store = Store()
    scaled, killed, sick = (
        worker(store, "d1", 5),
        worker(store, "d2", 16),
        worker(store, "d3", 1, "it is hot"),
    )
    for each in (scaled, killed, sick):
        await each.post()
    for each in (scaled, sick):
        await each.announce_leaving()
    router = Router("a", store)
    assert (await router.seen())["lost"] == []  # They may be about to join.
    clock.now += GONE_SECONDS
    seen = await router.seen()
    reasons = {row["id"]: (row["host"], row["replica"], row["reason"][:33]) for row in seen["lost"]}
    assert reasons == {
        "d2": ("node-7", "r1", "its process ended without warning"),
        "d3": ("node-7", "r1", "it is hot"),
    }
    assert seen["handoffs"] == {"committed": 22}


async def test_old_reports_are_summed_up_and_count_once_even_if_that_is_cut_short(clock):
    store = Store()
    router, start = Router("a", store), (await Router("b", store).seen())["started_at"]
    for turn in range(3):
        await worker(store, f"gone-{turn}", 10).post()
        await worker(store, "listed", 1).post()
        before = dict(store)
        clock.now += WINDOW_SECONDS + 1
        await router.reporter.retire(["listed"])
        assert sorted(store) == ["listed", "retired"]
        store[f"gone-{turn}"] = before[f"gone-{turn}"]
        seen = await Router("b", store).seen()
        assert seen["handoffs"] == {"committed": 10 * (turn + 1) + 1} and seen["started_at"] <= start


async def test_a_head_that_hangs_leaves_the_last_figures_and_a_warning(monkeypatch):
    store, back = Store(), threading.Event()
    await worker(store, "d1", 5).post()
    router = Router("a", store)
    await router.seen()
    monkeypatch.setattr(reports, "READ_SECONDS", 0.01)
    store.get = lambda key: back.wait(5) and None
    threads = threading.active_count()
    seen = [await router.seen() for _ in range(10)][-1]
    assert threading.active_count() <= threads + 1
    back.set()
    assert seen["handoffs"] == {"committed": 5}
    assert "Ray's head has not answered" in seen["verdict"]["problems"][0]["text"]


async def test_a_keys_file_that_one_router_cannot_use_is_a_warning_on_all():
    store = Store()
    a, b = Router("a", store), Router("b", store)
    b.keys_file_broken.set(1)
    await b.reporter.post()
    assert "keys file cannot be used" in (await a.seen())["verdict"]["problems"][0]["text"]


async def test_the_report_of_a_later_release_is_read():
    report = orjson.loads(orjson.dumps(replace(Report("d1", "decode"), totals={"handoffs committed": 2})))
    store = Store(d1=orjson.dumps(report | {"new": 1}).decode())
    assert (await Router("a", store).seen())["handoffs"] == {"committed": 2}
