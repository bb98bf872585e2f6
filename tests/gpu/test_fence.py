"""A page is not offered while its write is still queued."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import torch

from transfer.handoff.source_driver import SourceDriver
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.pool import PagePool
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Progress
from transfer.pages.seals import Seals
from transfer.pages.store import PageStore
from transfer.protocol.handshake import Greeting, agree
from transfer.protocol.messages import LeaseId, Open
from transfer.protocol.offer_digests import offer_digests
from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import LocalShard

PLANE = Plane("kv", Role.KV, 4, 4096, "")
TOKENS = [1, 2, 3, 4]


def write_late(store):
    """Queue a write to the page behind long work, and return what waits for it."""
    (pool,) = store.segments["kv"]
    if pool.is_cuda:
        torch.cuda._sleep(2 * 10**9)
        pool.fill_(7)
        return torch.cuda.synchronize
    # A CPU has no queue, so a thread stands in for the stream and its event.
    (stream := threading.Timer(0.3, pool.fill_, [7])).start()
    vars(store).setdefault("fence", lambda: stream.join)
    return stream.join


async def offer_is_of_the_written_page(store):
    pool, waits, me, messages = PagePool(1), [], Greeting("source", {}), asyncio.Queue()

    def compute(job):
        waits.append(write_late(store))
        job.on_progress(Progress(len(TOKENS), {"kv": dict(enumerate(pool.allocate(1)))}, 0))

    engine = SimpleNamespace(
        layout=store.layout,
        pins={"kv": pool},
        prefill=lambda job: asyncio.get_running_loop().call_soon(compute, job),
    )
    shard = LocalShard(store, HandoffSettings(transport="grpc"))
    engine.seals = Seals(engine.pins, [shard])
    # Loading a kernel waits for the device, which would hide a missing fence.
    store.segments["kv"][0].fill_(0)
    store.fence()()
    await shard.digests("kv", [0])
    source = SourceDriver(me, engine, [shard], 0.5)
    source.open(Open(LeaseId("sink", 0), agree(me, me), 0, TOKENS, b"", {"kv": [0]}, 0), messages.put_nowait)
    offer = await messages.get()
    waits[0]()
    shard.close()
    assert set(store.gather("kv", [0])) == {7}
    return offer.digests == offer_digests(
        Prefix(TOKENS), len(TOKENS), PLANE, [0], [store.digests("kv", [0]).tobytes()]
    )


@pytest.mark.parametrize("fenced", [True, False])
def test_the_offer_waits_for_the_write_and_only_the_fence_makes_it(device, fenced):
    store = PageStore.allocate(Layout((PLANE,)), {"kv": 1}, torch.device(device))
    if not fenced:
        store.fence = lambda: lambda: None
    assert asyncio.run(offer_is_of_the_written_page(store)) == fenced


@pytest.mark.gpu
def test_handoff_work_does_not_wait_for_the_engines_stream():
    store = PageStore.allocate(Layout((PLANE,)), {"kv": 1}, torch.device("cuda"))

    def hand_off():
        store.scatter("kv", [0], store.gather("kv", [0]))
        store.digests("kv", [0])

    store.fence()()
    hand_off()  # Loading a kernel waits for the device.
    torch.cuda._sleep(10**10)
    hand_off()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
