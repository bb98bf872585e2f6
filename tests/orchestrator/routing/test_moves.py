"""A leaving worker's sequences, through real workers."""

import asyncio
import threading

import pytest
from prometheus_client import REGISTRY

from tests.support.engines import random_tokens, request, running
from tests.support.pools import metric, pools, read
from tests.support.waiting import until
from workers.api.request import Finish, Output, Sampling
from workers.engines.torch.engine import TorchEngine
from workers.engines.torch.runner import Runner

LENGTHS = 1, 15, 16, 37, 100
SAMPLING = Sampling(seed=7, logprobs=2, frequency_penalty=0.5)


def requests():
    return [request(random_tokens(length), 30, SAMPLING) for length in LENGTHS]


async def quiet_answers(model):
    async with running(model) as driver:
        return [answer.bits for answer in await driver.generate_all(requests())]


def count(name):
    return REGISTRY.get_sample_value(f"baton_{name}_total")


async def answering(cluster, worker, monkeypatch):
    """Start the requests, and hold the worker in mid-answer until all are to move, or the event is set."""
    runner, move, moves, go_on = worker._engine.runner, worker._requests.move, [], threading.Event()

    def step(work):
        if all(stream.backlog >= 3 for stream in streams):
            go_on.wait(60)
        return Runner.step(runner, work)

    def counted_move(id):
        move(id)
        moves.append(id)
        if len(moves) == len(streams):
            go_on.set()

    streams = [cluster.start(each) for each in requests()]
    monkeypatch.setattr(runner, "step", step)
    monkeypatch.setattr(worker._requests, "move", counted_move)
    await until(lambda: all(stream.backlog >= 3 for stream in streams))
    return streams, go_on


async def test_sequences_go_on_elsewhere_and_nothing_is_computed_twice(model, monkeypatch):
    async with pools(model, decode=1, min_handoff_tokens=256) as cluster:
        old = cluster.workers[0]
        before = count("migrations"), count("request_retries")
        streams, _ = await answering(cluster, old, monkeypatch)
        new = await cluster.add("decode")
        await cluster.remove(old)
        answers = await asyncio.gather(*map(read, streams))
        await cluster.wait_idle()
        assert (count("migrations"), count("request_retries")) == (before[0] + len(LENGTHS), before[1])
        # The new worker feeds in the last token of each, as the old one would have.
        assert metric(old, "baton_prompt_tokens_total") == sum(LENGTHS)
        assert metric(new, "baton_prompt_tokens_total") == len(LENGTHS)
        assert sum(metric(each, "baton_generated_tokens_total") for each in (old, new)) == 30 * len(LENGTHS)
        assert (old.status().pages.live, old.status().pages.pinned) == (0, 0)
    assert [answer.bits for answer in answers] == await quiet_answers(model)


async def test_an_engine_that_keeps_no_pages_moves_its_sequences_too(llama, monkeypatch):
    async def end_moving(engine):
        while engine._moving:
            engine._deliver(sequence := engine._moving.pop(), Output(sequence.id, None, Finish.MOVED))

    monkeypatch.setattr(TorchEngine, "_stop_moving", end_moving)
    async with pools(llama, decode=1) as cluster:
        old, before = cluster.workers[0], count("migrations")
        streams, _ = await answering(cluster, old, monkeypatch)
        await cluster.add("decode")
        await cluster.remove(old)
        answers = await asyncio.gather(*map(read, streams))
        assert count("migrations") == before + len(LENGTHS)
    assert [answer.bits for answer in answers] == await quiet_answers(llama)


@pytest.mark.parametrize("target", ["none", "leaves too", "dies unseen"])
async def test_with_nowhere_to_go_a_leaving_worker_finishes_them(llama, monkeypatch, target):
    async with pools(llama, decode=1) as cluster:
        old, before, lost = cluster.workers[0], count("migrations"), []
        streams, go_on = await answering(cluster, old, monkeypatch)
        if target != "none":
            other = await cluster.add("decode")
        if target == "dies unseen":
            monkeypatch.setattr(other._requests, "start", lambda *_: lost.append(other))
            leaving = asyncio.create_task(cluster.remove(old))
            await until(lambda: lost)
            await other.stop()
            await leaving
        else:
            leaving = asyncio.create_task(cluster.remove(*cluster.workers))
            await until(lambda: old.status().draining)
            go_on.set()
            await leaving
        answers = await asyncio.gather(*map(read, streams))
        assert count("migrations") == before
    assert [answer.bits for answer in answers] == await quiet_answers(llama)
