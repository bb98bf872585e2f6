"""In place of a GPU and NIXL: a worker's memory, the work queued on it, and the shard that serves both."""

import asyncio

import numpy as np
from xxhash import xxh3_64_intdigest

from tests.proof.simulation.chance import DELAY
from tests.proof.simulation.loop import this_process
from tests.proof.violation import Invariant, Violation
from transfer.protocol.handshake import NixlEndpoint, ShardInfo
from transfer.transports.base import ReadFailed

PAGE_BYTES = 18


def page_of(text):
    return (bytes([len(text)]) + text).ljust(PAGE_BYTES)


class Device:
    """A `Shard`. Queued work runs in order and behind the engine; copies and digests do not wait for it."""

    def __init__(self, cluster, sizes):
        self._loop, self._chance, self._devices = cluster.loop, cluster.chance, cluster.devices
        self.process = this_process()
        self.info = ShardInfo(self.process.name, "xxh3", NixlEndpoint(b"", "one host", False, None, ()))
        self.memory = {plane: [page_of(b"nothing")] * size for plane, size in sizes.items()}
        self.pools = None
        """The engine's, to see whether a page has changed its owner."""
        self._free_at, self._queued = 0.0, 0
        self._devices[self.info.id] = self

    @property
    def idle(self):
        return not self._queued

    def queue(self, callback, *arguments):
        self._free_at = max(self._free_at, self._loop.now) + self._chance.delay()
        self._queued += 1
        self._loop.call_at(self._free_at, self._run, callback, arguments)

    def _run(self, callback, arguments):
        self._queued -= 1
        callback(*arguments)

    def soon(self, function, *arguments):
        """The result of a function that runs after a delay, as on another thread."""
        future = self._loop.create_future()
        self._loop.call_later(self._chance.delay(), _report, future, function, *arguments)
        return future

    def fence(self):
        self.queue(_report, future := self._loop.create_future(), _nothing)
        return future

    def digests(self, plane, pages):
        return self.soon(self._digests, plane, pages)

    def gather(self, plane, pages):
        return self.soon(lambda: b"".join(self._take(plane, pages)))

    def scatter(self, plane, pages, data):
        values = [data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES)]
        if self._chance.strikes("endless read"):
            return self._loop.create_task(self._land_for_ever(plane, pages, values))
        return self.soon(self._land, plane, pages, self.pools[plane].generations(pages), values)

    async def read(self, peer, plane, theirs, ours):
        """Takes whatever the source's pages hold by now, and hangs while the source is stalled."""
        source, owners = self._devices[peer], self.pools[plane].generations(ours)
        await self.soon(_nothing)
        while source.process.alive and (until := source.process.stalled_until) > self._loop.now:
            self._loop.call_at(until, _report, resumed := self._loop.create_future(), _nothing)
            await resumed
        values = source._take(plane, theirs)
        if self._chance.strikes("endless read"):
            await self._land_for_ever(plane, ours, values)
        failed = not source.process.alive or self._chance.strikes("read error")
        await self.soon(self._land, plane, ours, owners, values[: len(values) // 2] if failed else values)
        if failed:
            raise ReadFailed("the connection broke")

    def connect(self, peer):
        return self.soon(str)

    def disconnect(self, peer):
        return self.soon(_nothing)

    def close(self):
        pass

    async def _land_for_ever(self, plane, pages, values):
        """A read that is never reported, and writes again and again."""
        owners, pause = self.pools[plane].generations(pages), DELAY
        while True:
            await asyncio.sleep(pause := 2 * pause)
            self._land(plane, pages, owners, values)

    def _digests(self, plane, pages):
        return np.array([xxh3_64_intdigest(self.memory[plane][page]) for page in pages], dtype=np.uint64)

    def _take(self, plane, pages):
        memory = self.memory[plane]
        values = [memory[page] for page in pages]
        if self._chance.strikes("damage"):
            values[-1:] = self._chance.pick(([page_of(b"noise")], [], [self._chance.pick(memory)]))
        return values

    def _land(self, plane, pages, owners, values):
        if self.pools[plane].generations(pages) != owners:
            raise Violation(Invariant.OWNER, f"a read lands in {plane} {pages} on {self.process.name}")
        for page, value in zip(pages, values, strict=False):
            self.memory[plane][page] = value


def _nothing():
    pass


def _report(future, function, *arguments):
    """The work is done even if nobody waits for it any more."""
    result = function(*arguments)
    if not future.done():
        future.set_result(result)
