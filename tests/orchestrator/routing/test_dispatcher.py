import asyncio
from dataclasses import replace

import pytest

from orchestrator.routing.backend import Overloaded, Unavailable
from orchestrator.routing.request import MAX_UNREAD
from tests.support.fake_workers import QUICK
from tests.support.waiting import until
from workers.api.request import Finish, Output, Request


async def read(stream):
    async with asyncio.timeout(10):
        return [output async for output in stream]


async def tokens(stream):
    return [output.token for output in await read(stream)]


async def test_requests_spread_over_both_pools(make):
    world = await make("d1", "d2", "p1", "p2")
    first, second = world.ask(), world.ask()
    assert [world[name].started[0][1] for name in ("d1", "d2")] == [["p1", "p2"], ["p2", "p1"]]
    world["d1"].step(5)
    world["d2"].step(5)
    assert first.backlog == 5
    assert await tokens(first) == await tokens(second) == [0, 1, 2, 3, 4]


async def test_load_from_other_routers_counts(make):
    world = await make("d1", "d2")
    world["d1"].state = replace(world["d1"].state, running=3)
    await until(lambda: world.router._workers["d1"].candidate.load == 3)
    world.ask()
    assert world["d2"].started


@pytest.mark.parametrize("fault", ["dies", "hangs", "errs", "is unhealthy"])
async def test_an_answer_goes_on_from_another_worker(make, fault):
    world = await make("d1", "d2")
    stream = world.ask()
    old, new = world["d1"], world["d2"]
    old.step(2)
    if fault == "dies":
        old.die()
    elif fault == "errs":
        old.fail()
    elif fault == "hangs":
        old.hung = True
    else:
        old.state = replace(old.state, healthy=False)
    await until(lambda: new.running)
    assert not old.running
    old.emit([Output(old.started[0][0].id, 666)])
    new.step(3)
    outputs = await read(stream)
    assert [(o.request_id, o.token, o.cached_tokens) for o in outputs[1:]] == [
        ("r", i, 0) for i in range(1, 5)
    ]
    assert outputs[0].cached_tokens == 7


async def test_a_worker_that_misses_polls_but_sends_tokens_keeps_its_requests(make):
    world = await make("d1", "d2")
    world.ask(max_tokens=999)
    busy, polls = world["d1"], []

    async def status(*_, **__):
        polls.append(busy.step())
        await asyncio.Event().wait()

    busy.status = status
    await until(lambda: len(polls) > 2 * QUICK.missed_polls)
    assert busy.running
    assert not world["d2"].started


async def test_a_request_waits_for_a_replacement(make):
    world = await make("d1")
    stream = world.ask()
    world["d1"].step(2)
    world["d1"].die()
    assert not world.router.ready
    with pytest.raises(Unavailable):
        world.ask()
    await world.list("d2")
    world["d2"].step(3)
    assert await tokens(stream) == [0, 1, 2, 3, 4]
    assert world["d1"].closed


async def test_the_wait_for_a_replacement_is_bounded(make):
    world = await make("d1", replacement=0.02)
    stream = world.ask()
    world["d1"].die()
    (output,) = await read(stream)
    assert output.finish is Finish.ERROR
    assert "No decode worker" in output.error


async def differing(world, name, **change):
    state = world[name].state = replace(world[name].state, **change)
    await until(lambda: world.router._workers[name].status == replace(state, metrics=""))


@pytest.mark.parametrize("change", [{"fingerprint": "new"}, {"max_length": 5}], ids=["model", "length"])
@pytest.mark.parametrize("cause", ["death", "pause"])
async def test_an_answer_goes_on_only_where_it_can_be_the_same(make, monkeypatch, change, cause):
    world = await make("d1", "d2", "d3")
    await differing(world, "d2", **change)
    if cause == "pause":
        monkeypatch.setattr("orchestrator.routing.request.MAX_UNREAD", 2)
    stream = world.ask()
    world["d1"].step(2)
    monkeypatch.undo()
    world["d1"].die()
    reader = asyncio.create_task(tokens(stream))
    await until(lambda: world["d2"].started or world["d3"].started)
    assert not world["d2"].started
    world["d3"].step(3)
    assert await reader == [0, 1, 2, 3, 4]


async def test_with_only_another_model_left_a_begun_answer_fails_and_a_new_one_is_served(make):
    world = await make("d1", replacement=0.02)
    begun = world.ask()
    world["d1"].step(2)
    new = world.ask()
    await world.list("d1", "d2")
    await differing(world, "d2", fingerprint="new")
    world["d1"].die()
    world["d2"].step(5)
    assert await tokens(new) == [0, 1, 2, 3, 4]
    outputs = await read(begun)
    assert [output.token for output in outputs] == [0, 1, None]
    assert "differ in model or settings" in outputs[-1].error


async def test_a_request_that_crashes_workers_spends_its_budget_and_no_more(make):
    world = await make("d1")
    stream = world.ask()
    for _ in range(QUICK.retries + 1):
        await until(lambda: world["d1"].running)
        world["d1"].step()
        world["d1"].fail()
    *_, output = await read(stream)
    assert output.finish is Finish.ERROR
    assert "out of order" in output.error
    assert len({request.id for request, _ in world["d1"].started}) == QUICK.retries + 1


async def test_isolated_requests_start_one_at_a_time_and_not_on_the_last_worker(make):
    world = await make("d1", "p1", "p2")
    bystander, crasher, other = world.ask(), world.ask(), world.ask()
    await world.list("d1", "d2", "d3", "p1", "p2")
    world["d3"].state = replace(world["d3"].state, running=9)
    await until(lambda: world.router._workers["d3"].candidate.load == 9)
    world["d1"].die()
    assert [len(sources) for _, sources in world["d2"].started] == [1, 1, 1]
    world["d2"].die()
    assert not world["d3"].started
    await world.list("d3", "d4", "p1", "p2")
    assert [sources for name in ("d3", "d4") for _, sources in world[name].started] == [[], []]
    assert world["d3"].started[0][0].priority == -1
    world["d3"].die()
    assert [output.finish for output in await read(crasher)] == [Finish.ERROR]
    await world.list("d4", "d5")
    world["d4"].step(5)
    world["d5"].step(5)
    assert await tokens(bystander) == await tokens(other) == [0, 1, 2, 3, 4]


async def test_a_pool_that_was_scaled_down_to_one_still_starts_an_isolated_request(make):
    world = await make("d1", pools={"decode": 3})
    stream = world.ask()
    for lost, restarted in (("d1", "d2"), ("d2", "d3")):
        world[lost].die()
        await world.list(restarted)
    assert world["d3"].running
    world["d3"].step(5)
    assert await tokens(stream) == [0, 1, 2, 3, 4]


async def test_an_invalid_request_is_not_retried(make):
    world = await make("d1", "d2")
    stream = world.ask()
    world["d1"].emit([Output(world["d1"].started[0][0].id, None, Finish.INVALID, error="bad grammar")])
    assert [output.error for output in await read(stream)] == ["bad grammar"]
    assert not world["d2"].started


async def test_a_full_queue_refuses_all_of_a_batch_until_a_place_is_freed(make):
    world = await make("d1")
    held = [world.ask() for _ in range(3)]
    batch = [Request("a", [1], 1), Request("b", [1], 1)]
    with pytest.raises(Overloaded):
        world.router.generate(batch)
    held[0].close()
    held[0].close()
    assert len(world["d1"].running) == 2
    assert len(world.router.generate(batch)) == 2


async def test_a_closed_request_is_not_resumed(make):
    world = await make("d1")
    stream = world.ask()
    world["d1"].die()
    stream.close()
    await world.list("d2")
    assert not world["d2"].started
    assert await read(stream) == []


async def test_a_reader_that_stalls_holds_bounded_memory_and_loses_nothing(make):
    world = await make("d1", retries=0)
    stream = world.ask(MAX_UNREAD + 10)
    world["d1"].step(MAX_UNREAD + 10)
    assert stream.backlog == MAX_UNREAD
    assert not world["d1"].running
    reader = asyncio.create_task(tokens(stream))
    await until(lambda: world["d1"].running)
    world["d1"].step(10)
    assert await reader == list(range(MAX_UNREAD + 10))


async def test_a_leaving_worker_finishes_what_it_has_and_gets_nothing_new(make):
    world = await make("d1", "d2")
    stream = world.ask()
    await world.list("d2")
    world.ask(), world.ask()
    assert (len(world["d1"].started), world["d1"].closed) == (1, False)
    world["d1"].step(5)
    assert await tokens(stream) == [0, 1, 2, 3, 4]
    await world.list("d2")
    assert world["d1"].closed


async def test_a_move_is_no_failure_and_its_pages_are_kept_until_the_next_token(make):
    world = await make("d1", "d2", "p1", retries=0)
    stream, old, new = world.ask(), world["d1"], world["d2"]
    old.step(2)
    old.state = replace(old.state, draining=True)
    await until(lambda: old.moves)
    old.emit([Output(old.moves[0], None, Finish.MOVED)])
    ((request, sources),) = new.started
    assert (request.generated, request.moved, sources) == ((0, 1), True, ["d1", "p1"])
    assert old.running
    new.step(3)
    assert not old.running
    assert await tokens(stream) == [0, 1, 2, 3, 4]


async def test_nothing_moves_to_another_model_or_to_an_unfit_worker(make):
    world = await make("d1", "d2", "d3", "d4", "d5")
    world.ask()
    world["d1"].step()
    for name, change in {
        "d2": {"fingerprint": "new"},
        "d3": {"draining": True},
        "d4": {"healthy": False},
    }.items():
        world[name].state = replace(world[name].state, **change)
    world["d5"].state = replace(world["d5"].state, max_length=7)
    pool = world.router._policy.decode
    await until(lambda: pool.members.keys() == {"d1", "d2", "d5"} and ("f", 7) in pool.kinds)
    await until(lambda: pool.members["d2"].status.fingerprint == "new")
    world["d1"].state = replace(world["d1"].state, draining=True)
    await until(lambda: world.router._workers["d1"].status.draining)
    assert not world["d1"].moves


async def test_a_new_router_waits_for_its_pools_but_not_for_ever(make):
    pools = {"prefill": 1, "decode": 1}
    world = await make("d1", pools=pools)
    assert not world.router.ready
    await world.list("d1", "p1")
    assert world.router.ready
    await world.list("d1")
    assert world.router.ready
    hasty = await make("d1", pools=pools, warm_up=0.01)
    await until(lambda: hasty.router.ready)
