"""What a router says of its workers: `/status`, `/metrics` and its log."""

from dataclasses import replace

import pytest

from orchestrator.operations.samples import Samples
from orchestrator.routing import metrics
from tests.support.waiting import until


async def test_status_is_fresh_and_says_why_a_worker_is_not_ready(make):
    world = await make(*(f"decode-{n}" for n in range(5)), "prefill-0", poll_period=60)
    world["decode-0"].state = replace(world["decode-0"].state, running=2)
    world["decode-1"].state = replace(world["decode-1"].state, draining=True)
    world["decode-2"].state = replace(world["decode-2"].state, healthy=False, health_problem="it crashed")
    world["decode-3"].dead = world["decode-4"].hung = world["prefill-0"].hung = True
    status = await world.router.status()
    assert [tuple(row.values()) for row in status["unready"]] == [
        ("prefill-0", "prefill", "unresponsive", "it did not answer within 0.02 s"),
        ("decode-1", "decode", "leaving", "it finishes what it has, and gets nothing new"),
        ("decode-2", "decode", "unhealthy", "it crashed"),
        ("decode-3", "decode", "unreachable", "refused"),
        ("decode-4", "decode", "unresponsive", "it did not answer within 0.02 s"),
    ]
    assert list(status["unready"][0]) == ["id", "role", "state", "reason"]
    pages = {"free": 4, "cached": 0, "live": 0, "pinned": 0, "quarantined": 0}
    row = {"id": "decode-0", "role": "decode", "pid": 1, "running": 2, "waiting": 0, "pages": pages}
    assert status["workers"] == [row | {"state": "ready", "reason": ""}]


async def test_a_hung_worker_stays_listed_until_it_answers_again(make):
    world = await make("d1", "d2")
    world["d1"].hung = True
    await until(lambda: world.router._workers["d1"].status is None)
    status = await world.router.status()
    assert [(row["id"], row["state"]) for row in status["unready"]] == [("d1", "unresponsive")]
    world["d1"].hung = False
    await until(lambda: world.router._workers["d1"].status)
    status = await world.router.status()
    assert (len(status["workers"]), status["unready"]) == (2, [])


def count(world, name, tokens):
    label = f'{{worker="{name}"}}'
    text = (
        f"# HELP tokens_total Tokens.\n# TYPE tokens_total counter\ntokens_total{label} {tokens}\n"
        f"# HELP pages Pages.\n# TYPE pages gauge\npages{label} 4\n"
        f"# HELP wait Waits.\n# TYPE wait histogram\nwait_count{label} {tokens}\n"
    )
    world[name].state = replace(world[name].state, metrics=text)


async def scrape(world):
    samples = Samples((await world.router.metrics()).decode())
    return [samples.total(name) for name in ("tokens_total", "wait_count", "pages")]


async def test_counters_do_not_go_down_when_a_worker_hangs_or_goes_but_its_gauges_end(make):
    world = await make("d1", "d2")
    count(world, "d1", 5), count(world, "d2", 7)
    assert await scrape(world) == [12, 12, 8]
    world["d1"].hung = True
    assert await scrape(world) == [12, 12, 4]
    world["d1"].hung = False
    count(world, "d1", 6)
    await until(lambda: world.router._workers["d1"].status)
    assert await scrape(world) == [13, 13, 8]
    await world.list("d2")
    assert await scrape(world) == [13, 13, 4]


async def test_only_so_many_departed_workers_are_remembered(make, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_DEPARTED", 2)
    world = await make()
    for number in range(5):
        await world.list(f"d{number}")
        count(world, f"d{number}", 10**number)
        tokens, *_ = await scrape(world)
    assert tokens == 11100


async def test_a_router_that_shares_its_port_has_the_counters_although_another_was_scraped(make):
    world = await make(endpoint="a")
    await world.list("d1", endpoints=["a", "a"])
    count(world, "d1", 5)
    await until(lambda: world["d1"].polls > 3)
    world["d1"].hung = True
    assert await scrape(world) == [5, 5, 0]


async def test_two_endpoints_report_each_worker_once(make):
    names, lines = [f"d{i}" for i in range(8)], []
    for endpoint in "ab":
        world = await make(endpoint=endpoint)
        await world.list(*names, endpoints=["a", "b"])
        lines += (await world.router.metrics()).decode().splitlines()
    assert sorted(lines) == [f"up_{name} 1" for name in names]


@pytest.mark.parametrize(("others", "warned"), [(["p1"], True), (["p1", "p2"], False), ([], False)])
async def test_pools_that_cannot_hand_off_are_warned_of_once(make, caplog, others, warned):
    world = await make()
    for name in ("d1", "d2", "p2"):
        world.add(name, fingerprint="new")
    for _ in range(3):
        await world.list("d1", "d2", *others)
    assert len(caplog.messages) == warned
    assert all(word in line for line in caplog.messages for word in ("d1, d2", "p1", "baton doctor"))
