"""What a router does once a worker says that it computes wrongly."""

from dataclasses import replace

import pytest
from prometheus_client import REGISTRY

from orchestrator.routing.request import MAX_UNREAD
from tests.support.fake_workers import World
from tests.support.pools import read
from tests.support.waiting import until
from workers.api import wire
from workers.api.request import Finish, Output

PROBLEM = "it computes wrongly: so say its probes"


@pytest.fixture
async def world():
    yield (world := World())
    await world.router.close()


async def polls(worker, count=2):
    due = worker.polls + count
    await until(lambda: worker.polls >= due)


async def condemn(worker):
    worker.state = replace(worker.state, healthy=False, wrong=True, health_problem=PROBLEM)
    await polls(worker)


@pytest.mark.parametrize("tokens", [2, MAX_UNREAD], ids=["running", "paused"])
@pytest.mark.parametrize("wrong", ["p0", "d0"])
async def test_an_answer_that_it_had_a_part_in_ends_with_an_error(world, wrong, tokens):
    before = REGISTRY.get_sample_value("baton_wrong_workers_total")
    await world.list("p0", "d0")
    stream = world.ask(2000)
    world["d0"].step(tokens)
    await world.list("p0", "d0", "d1")
    await condemn(world[wrong])
    assert not world["d0"].running
    assert not world["d1"].started
    *given, last = (await read(stream)).outputs
    assert (len(given), last.finish) == (tokens, Finish.ERROR)
    assert f"{wrong} was found to compute wrongly" in last.error
    (unready,) = (await world.router.status())["unready"]
    assert (unready["id"], unready["state"], unready["reason"]) == (wrong, "unhealthy", PROBLEM)
    assert REGISTRY.get_sample_value("baton_wrong_workers_total") == before + 1


async def test_other_answers_go_on_and_one_with_no_token_starts_anew_under_another_salt(world):
    await world.list("d0")
    running = world.ask()
    world["d0"].step()
    await world.list("p0", "d0")
    starting = world.ask()
    await condemn(world["p0"])
    _, (first, offered), (second, sources) = world["d0"].started
    assert (offered, sources) == (["p0"], [])
    assert first.salt != second.salt
    assert first.id not in world["d0"].running
    world["d0"].step(5)
    assert (await read(running)).tokens == (await read(starting)).tokens == [0, 1, 2, 3, 4]


async def test_a_worker_that_runs_no_probes_is_not_called_to_compare_them(world):
    """One of the last release lacks the call, as this fake does."""
    await world.list("d0", "d1")
    await condemn(world["d1"])
    await polls(world["d0"], 12)
    assert [row["id"] for row in (await world.router.status())["workers"]] == ["d0"]


async def test_damage_ends_only_an_answer_that_has_tokens_from_that_worker(world):
    def discard(worker):
        step = wire.encode_step([Output(worker.running.popitem()[0], None, Finish.DISCARD, error="damage")])
        # A router of 0.1.0 knows only this field. It resumes after "error", and passes "invalid" on.
        assert step.outputs[0].finish == "invalid"
        worker.emit(wire.decode_step(step))

    await world.list("d0")
    stream = world.ask(2000)
    await world.list("d0", "d1")
    discard(world["d0"])
    world["d1"].step(2)
    discard(world["d1"])
    *given, last = (await read(stream)).outputs
    assert (len(given), last.finish) == (2, Finish.ERROR)
    assert "d1 found damage in its cache, so discard this answer" in last.error
