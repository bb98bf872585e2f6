"""What a router's session writes to a worker, and when."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest

from tests.support.waiting import until
from transfer.rpc.tasks import Tasks
from workers.api import wire
from workers.api.client import Session
from workers.api.request import Finish, Request


@pytest.fixture
async def worker():
    async def write(orders):
        await worker.room.acquire()
        worker.starts += orders.starts

    call, tasks = SimpleNamespace(read=asyncio.Event().wait, write=write, cancel=lambda: None), Tasks()
    worker = SimpleNamespace(room=asyncio.Semaphore(0), starts=[], outputs=[])
    worker.session = Session(SimpleNamespace(Session=lambda: call), tasks, worker.outputs.extend, print)
    yield worker
    worker.session.close()
    await tasks.cancel()


async def test_long_starts_are_encoded_only_as_the_worker_takes_them(worker, monkeypatch):
    encoded, encode = [], wire.encode_start
    monkeypatch.setattr(wire, "encode_start", lambda r, sources: encoded.append(r.id) or encode(r, sources))
    prompt = array("I", range(100_000))
    for id in "abc":
        worker.session.start(Request(id, prompt, 1), ())
    await until(lambda: encoded)
    await asyncio.sleep(0.05)
    assert encoded == ["a"]
    worker.session.cancel("b")
    for _ in range(3):
        worker.room.release()
    await until(lambda: len(worker.starts) == 2)
    assert [(start.id, start.prompt[:]) for start in worker.starts] == [(id, list(prompt)) for id in "ac"]


async def test_a_request_that_cannot_be_encoded_fails_alone(worker):
    worker.room.release()
    worker.session.start(Request("a", [-1], 1), ())
    worker.session.start(Request("b", [1], 1), ())
    await until(lambda: worker.starts)
    assert [start.id for start in worker.starts] == ["b"]
    assert [(output.request_id, output.finish) for output in worker.outputs] == [("a", Finish.INVALID)]
