"""Routers that share nothing but the head's store, as on several hosts."""

from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Gauge, Histogram

from orchestrator.cluster.traffic import SILENT_EXCHANGES, Traffic
from orchestrator.operations.inspector import Inspector
from transfer.rpc.credentials import THIS_PROCESS


class Store(dict):
    put, delete = dict.__setitem__, dict.__delitem__


def router(name, store, seconds, queued):
    registry = CollectorRegistry()
    Histogram("baton_time_to_first_token_seconds", "", registry=registry).observe(seconds)
    Gauge("baton_requests_queued", "", ["role"], registry=registry).labels("decode").set(queued)
    traffic = Traffic(name, store, registry)
    traffic.routers = ["a", "b"]
    return SimpleNamespace(traffic=traffic, overview=Inspector(THIS_PROCESS, traffic.metrics).overview)


async def seen_by(one):
    overview = await one.overview()
    return tuple(overview.first_token), overview.queued["decode"]


async def test_each_router_counts_all_and_one_that_hangs_or_goes_keeps_only_its_totals():
    store = Store()
    a, b = router("a", store, 1, 3), router("b", store, 20, 40)
    for each in (a, b, a):
        await each.traffic.exchange()
    assert [await seen_by(a), await seen_by(b)] == [((21, 2), 43)] * 2
    for _ in range(SILENT_EXCHANGES):
        await a.traffic.exchange()
    assert await seen_by(a) == ((21, 2), 3)
    for each in (b, a):
        await each.traffic.exchange()
    assert await seen_by(a) == ((21, 2), 43)
    a.traffic.routers = ["a"]
    await a.traffic.exchange()
    assert (await seen_by(a), list(store)) == (((21, 2), 3), ["a"])
