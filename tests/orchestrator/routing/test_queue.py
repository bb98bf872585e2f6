"""The router's queue, before workers that are stepped by hand."""

import asyncio
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest

from orchestrator.routing.short_hashes import short_hashes
from orchestrator.routing.states import State
from tests.support.api import metric
from tests.support.waiting import until
from workers.api.request import Finish, Output

LIMITS = {"max_sequences": 4, "step_tokens": 256, "max_length": 1 << 17, "min_handoff_tokens": 128}


@pytest.fixture
def start(make):
    async def start(*names, endpoints=(), replacement=30, **limits):
        world = await make(max_requests=200, replacement=replacement)
        for name in names:
            world.add(name, **LIMITS | limits)
        await world.list(*names, endpoints=endpoints)
        return world

    return start


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def started(worker):
    return [request.id.partition(".")[0] for request, _ in worker.started]


def sources(worker):
    return [addresses[0] for _, addresses in worker.started]


async def join(world, name, **limits):
    world.add(name, **LIMITS | limits)
    await world.list(*world)


async def test_a_worker_gets_one_more_than_its_places_and_a_new_one_takes_from_the_rest(start):
    world = await start("d1")
    streams = [world.ask(id=str(number)) for number in range(20)]
    assert started(world["d1"]) == list("01234")
    assert world.router.queued() == (await world.router.status())["queued"] == {"prefill": 0, "decode": 15}
    assert metric("baton_requests_queued", role="decode") == 15
    streams[5].close()
    await join(world, "d2")
    assert started(world["d2"]) == ["6", "7", "8", "9", "10"]
    streams[0].close()
    assert started(world["d1"])[5:] == ["11"]


async def test_rank_orders_the_queue_across_tenants_but_a_begun_answer_goes_first(start):
    world = await start("d1", max_sequences=1)
    world.ask(id="begun", tenant="batch", rank=9)
    world["d1"].step()
    for id, rank in (("sent", -2), ("batch", 9), ("usual", 0), ("urgent", -1)):
        world.ask(1, id=id, tenant=id, rank=rank)
    world["d1"].die()
    await join(world, "d2", max_sequences=1)
    world["d2"].step(9)
    assert started(world["d2"]) == ["begun", "sent", "urgent", "usual", "batch"]


async def test_prompts_wait_for_prefill_in_the_router_and_a_cached_turn_passes_them(start):
    world = await start("d1", "p1", max_sequences=64)
    world.ask(1, text("session", 3000))
    world["d1"].step()
    for number in range(50):
        world.ask(prompt=text(number, 2000), id="cold")
    assert world.router.queued() == {"prefill": 48, "decode": 0}
    world.ask(prompt=text("session", 3020), id="turn")
    assert started(world["d1"])[1:] == ["cold", "cold", "turn"]
    await join(world, "p2")
    assert sources(world["d1"])[4:] == ["p2", "p2"]


async def test_the_prompts_of_a_full_decode_worker_do_not_keep_prefill_from_another(start):
    world = await start("d1", "d2", "p1", max_sequences=64)
    for number in range(20):
        world.ask(1, text(number, 2000))
    for _ in range(10):
        world["d2"].step()
    assert (len(world["d1"].started), len(world["d2"].started)) == (2, 18)


@pytest.mark.parametrize("shared", [0, 2048])
@pytest.mark.parametrize("lengths", [[20_000, 300, 20_000], [20_000] * 4])
async def test_long_prompts_spread_by_their_tokens_and_a_next_turn_returns(start, shared, lengths):
    world = await start("d1", "p1", "p2", max_sequences=64)
    prompts = [text("system", shared) + text(number, length) for number, length in enumerate(lengths)]
    for prompt in prompts:
        world.ask(prompt=prompt)
        await until(lambda: not world.router._requests.count(State.HASHING))
    chosen = sources(world["d1"])
    long = [source for source, length in zip(chosen, lengths, strict=True) if length == 20_000]
    assert long.count("p1") == long.count("p2")
    for number in (0, 2):
        world.ask(prompt=prompts[number] + text("result", 500))
        await until(lambda: not world.router._requests.count(State.HASHING))
        assert sources(world["d1"])[len(chosen) + number // 2] == chosen[number]


async def test_a_next_turn_waits_for_the_worker_that_has_it_and_others_pass(start):
    world = await start("d1", "d2", max_sequences=1)
    world.ask(9, text("session", 8000))
    world["d1"].step()
    world.ask(9, text("session", 8010), id="second")
    world["d1"].step()
    world.ask(prompt=text("session", 8020), id="third")
    world.ask(prompt=text("other", 8000), id="other")
    assert (started(world["d1"]), started(world["d2"])) == (["r", "second"], ["other"])
    world["d1"].step(7)
    assert started(world["d1"])[-1] == "third"


async def test_a_burst_on_one_cold_prefix_stays_on_one_worker(start):
    world = await start("d1", "d2", "p1", "p2", max_sequences=64)
    for number in range(16):
        world.ask(prompt=text("shared", 2048) + text(number, 20))
    assert len(world["d1"].started) == 16


async def test_the_order_is_fair_between_keys_and_by_priority_within_one(start):
    world = await start("d1", max_sequences=1)
    for _ in range(30):
        world.ask(1, id="flood", tenant="a")
    world.ask(1, id="other", tenant="b")
    world.ask(1, id="urgent", tenant="a", priority=-1)
    for _ in range(32):
        world["d1"].step()
    order = started(world["d1"])
    assert len(order) == 32 and {"other", "urgent"} <= set(order[:5])


async def test_each_router_has_a_share_of_a_worker_that_the_other_fills(start):
    world = await start("d1", endpoints=["", "other"], running=4)
    for _ in range(10):
        world.ask()
    assert len(world["d1"].started) == 3
    world["d1"].state = replace(world["d1"].state, running=3)
    await until(lambda: len(world["d1"].started) == 5)


async def test_a_stream_runs_on_a_leaving_worker_until_a_place_is_free_and_then_goes_first(start):
    world = await start("d1", max_sequences=1)
    stream = world.ask(99, id="stream")
    world["d1"].step()
    await join(world, "d2", max_sequences=1)
    for _ in range(9):
        world.ask(2, id="new")
    world["d1"].state = replace(world["d1"].state, draining=True)
    await until(lambda: world.router._to_move)
    world["d2"].step()
    assert not world["d1"].moves
    world["d2"].step()
    assert world["d1"].moves == [stream.attempt_id]
    world["d1"].emit([Output(stream.attempt_id, None, Finish.MOVED)])
    assert started(world["d2"]) == ["new", "new", "new", "stream"]


async def test_an_answer_that_lost_its_worker_goes_before_those_that_have_not_begun(start):
    world = await start("d1", "d2", max_sequences=1)
    world.ask(99, id="stream")
    world["d1"].step()
    for _ in range(9):
        world.ask(1, id="new")
    world["d1"].die()
    assert started(world["d2"])[:3] == ["new", "new", "stream"]


async def test_a_wait_for_room_outlasts_the_wait_for_a_replacement(start):
    world = await start("d1", replacement=0.2)
    streams = [world.ask(1) for _ in range(30)]
    world["d1"].die()
    await join(world, "d2")
    await asyncio.sleep(0.4)
    for _ in range(10):
        world["d2"].step()
    assert [(await anext(stream)).finish for stream in streams] == [Finish.LENGTH] * 30


async def ask_hashed(world, *args, **fields):
    world.ask(*args, **fields)
    while world.router._requests.count(State.HASHING):  # noqa: ASYNC110
        await asyncio.sleep(0)


@pytest.mark.parametrize("holders", [1, 3])
async def test_a_new_prefill_worker_takes_from_a_backlog_with_a_long_system_text(start, holders):
    names = [f"p{number}" for number in range(holders)]
    world, system = await start("d1", *names, max_sequences=64), text("system", 16_000)
    await ask_hashed(world, 1, system)
    world["d1"].step()
    for name in names:
        world.router._policy.prefill.cache.guess(name, short_hashes(system, world.router._epoch.salt(b"")))
    for number in range(30):
        await ask_hashed(world, prompt=system + text(number, 1000))
    await join(world, "p9")
    assert "p9" in sources(world["d1"])


async def test_turns_that_wait_for_one_worker_do_not_keep_others_from_an_idle_one(start):
    world, histories = await start("d1", "d2", max_sequences=1), [text(n, 30_000) for n in range(2)]
    for history, max_tokens in zip(histories, (9, 1), strict=True):
        await ask_hashed(world, max_tokens, history)
    world["d1"].step()
    world["d2"].step()
    for number in range(7):
        await ask_hashed(world, prompt=histories[0] + text(number + 9, 300), id="busy")
    await ask_hashed(world, prompt=histories[1] + text("result", 400), id="idle")
    assert started(world["d2"]) == ["r", "idle"]


async def test_a_request_that_only_a_full_worker_can_take_does_not_hold_up_the_rest(start):
    world = await start("d1", max_sequences=1)
    await join(world, "d2", max_sequences=1, max_length=100)
    for _ in range(3):
        world.ask(prompt=text("long", 110))
    world.ask(prompt=text("short", 90), id="short")
    assert started(world["d2"]) == ["short"]


async def test_requests_that_wait_for_a_cold_prefix_do_not_hold_up_a_cached_turn(start):
    world = await start("d1", "p1")
    world.ask(1, text("session", 3000))
    world["d1"].step()
    for _ in range(16):
        world.ask(prompt=text("cold", 4000), id="choice")
    world.ask(prompt=text("session", 3020), id="turn")
    assert started(world["d1"])[-1] == "turn"
    assert world.router.queued()["decode"] >= 10


@pytest.mark.parametrize("length", [100, 1000], ids=["computed in place", "handed off"])
async def test_an_arrival_at_a_backlog_costs_few_decisions(start, monkeypatch, length):
    world = await start("d1", "p1", max_sequences=64)
    for number in range(100):
        world.ask(prompt=text(number, length))
    monkeypatch.setattr(world.router._policy, "route", route := Mock(wraps=world.router._policy.route))
    world.ask(prompt=text("last", length))
    assert route.call_count == 1
