"""Decode workers that cannot compute a prompt, as SGLang's."""

import asyncio
from dataclasses import replace

import pytest
from prometheus_client import REGISTRY

from orchestrator.config.errors import InvalidRequest
from orchestrator.routing.backend import Unavailable
from orchestrator.routing.introductions import introduction
from tests.support.waiting import until
from workers.api import wire
from workers.api.request import Finish, Output

LONG = tuple(range(3, 900))


@pytest.fixture
def pools(make):
    async def pools(*names, status=None, **options):
        world = await make(max_requests=16, **options)
        for name in names:
            own = {"needs_handoff": name[0] == "d", "min_handoff_tokens": 128}
            world.add(name, **own | (status or {}).get(name, {}))
        await world.list(*names)
        await until(lambda: all(each.status for each in world.router._workers.values()))
        return world

    return pools


def sources_of(worker):
    return [sources for _, sources in worker.started]


async def outputs_of(stream):
    async with asyncio.timeout(20):
        return [output async for output in stream]


async def test_the_status_says_so_on_the_wire(pools):
    world = await pools("d0", status={"d0": {"refused_features": frozenset({"min_p"})}})
    assert wire.decode_status(wire.encode_status(world["d0"].state)) == world["d0"].state


async def test_every_attempt_has_a_source_and_a_failed_source_is_passed_over(pools):
    world = await pools("d0", "p0", "p1", "p2")
    stream, decode = world.ask(), world["d0"]
    for attempts in (1, 2, 3):
        await until(lambda attempts=attempts: len(decode.started) == attempts)
        decode.fail()
    assert sources_of(decode) == [["p0", "p1", "p2"], ["p1"], ["p2"]]
    (last,) = await outputs_of(stream)
    assert last.finish is Finish.ERROR and "3 times" in last.error and "out of order" in last.error


async def test_a_request_outlasts_the_only_prefill_worker(pools):
    world = await pools("d0", "d1", "p0", poll_period=0.1)
    stream = world.ask(2)
    world["p0"].dead = True
    world["d0"].fail()
    await until(lambda: not world.router.ready)
    with pytest.raises(Unavailable, match="No prefill worker"):
        world.ask()
    assert not world["d1"].started
    await world.list("d0", "d1", "p1")
    await until(lambda: world["d1"].started)
    world["d1"].step(2)
    assert sources_of(world["d1"]) == [["p1"]]
    assert [output.token for output in await outputs_of(stream)] == [0, 1]


async def test_without_a_prefill_worker_the_wait_ends_in_an_error_that_says_so(pools):
    world = await pools("d0", "p0", replacement=0.05)
    stream = world.ask()
    world["p0"].dead = True
    world["d0"].fail()
    (last,) = await outputs_of(stream)
    assert last.finish is Finish.ERROR and "No prefill worker" in last.error


async def test_a_decode_worker_that_no_source_matches_gets_nothing(pools):
    world = await pools(
        "d0", "d1", "d2", "p0", status={name: {"fingerprint": "new"} for name in ("d0", "d1")}
    )
    for _ in range(3):
        world.ask()
    assert [len(world[name].started) for name in ("d0", "d1", "d2")] == [0, 0, 3]


async def test_the_context_is_what_both_pools_hold(pools):
    world = await pools("d0", "p0", status={"p0": {"max_length": 500}})
    assert world.router.max_length == 500


async def test_a_shared_prefix_draws_requests_to_its_prefill_worker_only(pools):
    world = await pools("d0", "d1", "p0", "p1")
    world.ask(prompt=LONG)
    world.ask(prompt=LONG)
    assert sources_of(world["d0"]) == sources_of(world["d1"]) == [["p0", "p1"]]


@pytest.mark.parametrize("how", ["dies", "leaves"])
async def test_an_answer_goes_on_through_a_prefill_worker(pools, how):
    world = await pools("d0", "d1", "p0")
    stream, first, moves = (
        world.ask(4),
        world["d0"],
        REGISTRY.get_sample_value("baton_migrations_total"),
    )
    first.step(2)
    if how == "dies":
        first.die()
    else:
        first.state = replace(first.state, draining=True)
        await until(lambda: first.moves)
        first.emit([Output(first.moves[0], None, Finish.MOVED)])
    await until(lambda: world["d1"].started)
    ((resumed, sources),) = world["d1"].started
    assert (resumed.generated, resumed.moved, sources, first.running) == ((0, 1), False, ["p0"], {})
    world["d1"].step(2)
    assert [output.token for output in await outputs_of(stream)] == [0, 1, 2, 3]
    assert REGISTRY.get_sample_value("baton_migrations_total") - moves == (how == "leaves")


async def test_what_the_engine_cannot_do_is_refused_for_good(pools):
    world = await pools("d0", "p0", status={"d0": {"refused_features": frozenset({"prompt_logprobs"})}})
    with pytest.raises(InvalidRequest, match="does not support prompt_logprobs"):
        world.ask(prompt_logprobs=0)


async def test_it_is_told_its_sources_and_their_answers_and_has_no_vote(pools):
    world = await pools("d0", "p0")
    policy = world.router._policy
    source = policy.prefill.members["p0"]
    policy.update("p0", replace(source, status=replace(source.status, first_answers=(b"a",))))
    told = introduction(world["d0"].state, policy, str.upper, 0)
    assert ([peer.id for peer in told.peers], told.sources) == (["p0"], ["P0"])
