import asyncio
import time
from dataclasses import replace

from orchestrator.routing import speed
from tests.support.engines import random_tokens, request
from tests.support.pools import metric, pools
from tests.support.waiting import until
from workers.api.work import Work


async def work(world, **seconds):
    """Each worker reports that the same steps took it so long. The first has no peer to be held against."""
    for _ in range(speed.SLOW_REPORTS + 1):
        for name, spent in seconds.items():
            state = world[name].state
            world[name].state = replace(state, work=state.work + Work(spent, 10, 10, 1000, 1000))
        polls = {name: world[name].polls for name in seconds}
        await until(lambda: all(world[name].polls > count + 1 for name, count in polls.items()))  # noqa: B023


async def test_a_slow_worker_gets_no_requests_while_another_can_take_them(make, caplog):
    world = await make("d1", "d2", "p1", "p2")
    await work(world, d2=0.1, d1=1, p2=0.1, p1=1)
    world.ask(), world.ask()
    assert [sources for _, sources in world["d2"].started] == [["p2", "p1"]] * 2
    rows = {row["id"]: row for row in (await world.router.status())["workers"]}
    assert [rows[name]["state"] for name in ("d1", "d2", "p1", "p2")] == ["slow", "ready", "slow", "ready"]
    assert "10 times as long" in rows["d1"]["reason"]
    assert sum("Worker d1 is slow" in line for line in caplog.messages) == 1
    world["d2"].die()
    assert len(world["d1"].running) == 2
    assert world.router.ready


async def test_a_worker_that_recovers_gets_requests_again(make):
    world = await make("d1", "d2", slow_worker=1)
    await work(world, d2=0.1, d1=1)
    assert list(world.router.slow_workers()) == ["d1"]
    await until(lambda: not world.router.slow_workers())
    world.ask()
    assert world["d1"].started


async def test_a_throttled_engine_is_found_from_its_own_reports(llama, monkeypatch):
    monkeypatch.setattr(speed, "SLOW_SECONDS", 0.5)

    def throttled(*arguments):
        began = time.monotonic()
        outputs = step(*arguments)
        time.sleep(max(0.2, 20 * (time.monotonic() - began)))
        return outputs

    def two_requests(tokens):
        return asyncio.gather(*(cluster.generate(request(random_tokens(8), tokens)) for _ in range(2)))

    async with pools(llama, decode=2) as cluster:
        fast, slow = cluster.workers
        await two_requests(200)
        step = slow._engine.runner.step
        monkeypatch.setattr(slow._engine.runner, "step", throttled)
        await two_requests(10)
        assert list(cluster.router.slow_workers()) == [slow.id]
        before = metric(fast, "baton_generated_tokens_total")
        await two_requests(10)
        assert metric(fast, "baton_generated_tokens_total") == before + 20
