"""Real pools, stores, machines and transports around an engine that fills each page from its prefix."""

import asyncio
import random
import uuid
from contextlib import asynccontextmanager

import torch
from prometheus_client import CollectorRegistry

from transfer.handoff.handoffs import Handoffs
from transfer.pages.digester import LocalDigester
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.pool import PageCounts, PagePool
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Busy, Progress, Reservation
from transfer.pages.seals import Seals
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.channels import open_server
from transfer.rpc.credentials import Credentials
from transfer.transports.shard import LocalShard

LAYOUT = Layout(
    (
        Plane("kv", Role.KV, page_tokens=4, page_bytes=512, format="pattern"),
        Plane("index", Role.INDEX_K, page_tokens=8, page_bytes=128, format="pattern", ratio=2),
        Plane("window", Role.WINDOW, page_tokens=2, page_bytes=64, format="pattern", lookback=5),
    )
)


def strided_store(layout, size):
    """All planes as interleaved views on one storage, two segments to a plane, as vLLM lays caches out."""
    storage = torch.zeros(size, sum(plane.page_bytes for plane in layout.planes), dtype=torch.uint8)
    halves = storage.split([plane.page_bytes // 2 for plane in layout.planes] * 2, dim=1)
    return PageStore(layout, {p.name: halves[i :: len(layout.planes)] for i, p in enumerate(layout.planes)})


class PatternEngine:
    def __init__(self, layout=LAYOUT, size=64, ranks=1, strided=False, identity=None):
        self.layout = layout
        self.identity = identity or {"weights": "pattern"}
        self.pins = {plane.name: PagePool(size) for plane in layout.planes}
        sizes, cpu = dict.fromkeys(self.pins, size), torch.device("cpu")
        self.stores = [
            strided_store(layout, size) if strided else PageStore.allocate(layout, sizes, cpu)
            for _ in range(ranks)
        ]
        self.seals = Seals(self.pins, [LocalDigester(store) for store in self.stores])
        self.jobs = {}
        self.chunk_tokens = 8
        self.before_chunk = lambda length: asyncio.sleep(0)
        # Scatter the free lists, so that no two page tables agree.
        for pool in self.pins.values():
            pool.release(random.Random(id(pool)).sample(pool.allocate(size), size))

    def open_shards(self, settings):
        return [LocalShard(store, settings) for store in self.stores]

    def content(self, prefix, length, plane, index, rank):
        seed = prefix.hash(plane.page_end(index, length)) + f"{plane.name}{index}/{rank}".encode()
        return random.Random(seed).randbytes(plane.page_bytes)

    def holds(self, reservation):
        """Whether every page of the manifest has its own bytes."""
        prefix, length = reservation.prefix, reservation.length
        return all(
            store.gather(name, [reservation.empty[name][index]])
            == self.content(prefix, length, self.layout[name], index, rank)
            for name, indexes in self.layout.manifest(length).items()
            for index in indexes
            for rank, store in enumerate(self.stores)
        )

    def counts(self):
        return sum((pool.counts() for pool in self.pins.values()), PageCounts())

    def is_idle(self):
        return self.counts().free == sum(pool.size for pool in self.pins.values())

    def _allocate(self, length):
        manifest = self.layout.manifest(length)
        return {
            name: dict(zip(i, self.pins[name].allocate(len(i)), strict=True)) for name, i in manifest.items()
        }

    def _free(self, tables):
        for name, table in tables.items():
            self.pins[name].release(table.values())

    def prefill(self, job):
        self.jobs[job.id] = asyncio.create_task(self._compute(job))

    async def _compute(self, job):
        total = len(job.prefix)
        try:
            tables = self._allocate(total)
        except MemoryError:
            return job.on_failure(Busy("the pool is full"))
        try:
            for length in [*range(self.chunk_tokens, total, self.chunk_tokens), total]:
                await self.before_chunk(length)
                for name, table in tables.items():
                    plane = self.layout[name]
                    for index in (i for i in table if i * plane.page_tokens < length):
                        for rank, store in enumerate(self.stores):
                            store.scatter(
                                name, [table[index]], self.content(job.prefix, length, plane, index, rank)
                            )
                job.on_progress(Progress(length, tables, cached_tokens=3))
        finally:
            self._free(tables)

    def cancel(self, id):
        self.jobs[id].cancel()

    def recheck(self, pages):
        """It caches nothing."""

    async def reserve(self, tokens):
        empty = self._allocate(len(tokens))
        return Reservation("request", Prefix(tokens), len(tokens), {name: {} for name in empty}, empty)

    def quarantine(self, reservation):
        for name, table in reservation.empty.items():
            self.pins[name].quarantine(table.values())

    def refuse_oversized(self):
        """Nothing waits for pages here."""

    def release(self, reservation):
        self._free(reservation.empty)


CREDENTIALS = Credentials("the same in every process")


class Node:
    """A source and a sink in one."""

    def __init__(self, engine, settings):
        self.engine = engine
        self.shards = engine.open_shards(settings)
        self.registry = CollectorRegistry()
        self.handoffs = Handoffs(uuid.uuid4().hex, engine, self.shards, settings, self.registry)
        self.server, self.address = open_server(settings.host, settings.credentials)
        self.working = True
        self.handoffs.serve(self.server, lambda: self.working)

    async def pull(self, address, tokens):
        return await self.handoffs.pull(address, len(tokens), lambda: self.engine.reserve(tokens))

    async def fetch(self, address, tokens):
        """Pull, check and release."""
        committed = await self.pull(address, tokens)
        assert self.engine.holds(committed.reservation)
        self.engine.release(committed.reservation)

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels) or 0


@asynccontextmanager
async def node(engine=None, **settings):
    started = Node(engine or PatternEngine(), HandoffSettings(**{"credentials": CREDENTIALS, **settings}))
    await started.server.start()
    try:
        yield started
    finally:
        await started.server.stop(None)
        await started.handoffs.close()
        for shard in started.shards:
            shard.close()
