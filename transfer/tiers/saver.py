"""Writes what enters the prefix cache to the tiers, behind the step loop.

Eviction cannot wait for a copy, so pages are written while they are still cached. They are not held for it
either: a write whose pages get a new owner is dropped, which their generations tell.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from transfer.pages.layout import PageTables
from transfer.pages.reservations import CachedSequence, Pins
from transfer.pages.seals import Pages, Seals
from transfer.rpc.tasks import Tasks
from transfer.tiers.blocks import Blocks, Piece
from transfer.tiers.mover import Mover
from transfer.tiers.store import KEY_BYTES, Bytes, TierStore
from transfer.transports.shard import Shard

log = logging.getLogger(__name__)

MOST_WAITING = 256
"""Sequences that wait to be written to one tier. Beyond that, the oldest is dropped."""
_CHECK_BYTES = 2**24
"""Digested at a time. Requests' own checks use the same thread, and wait for no more than this."""

_Generations = dict[str, dict[int, int]]
"""For each plane, some pages with their generations."""


class Producer(Protocol):
    """What a write needs of an engine."""

    pins: Mapping[str, Pins]
    seals: Seals

    def recheck(self, pages: Pages) -> None: ...


class _Dropped(Exception):
    """The pages of a write are no longer what they were."""


class _Waiting:
    """A sequence, with its keys and its check, which are done once for all tiers."""

    def __init__(self, sequence: CachedSequence, blocks: Blocks) -> None:
        points = {blocks.last_point(length, len(sequence.prefix)) for length in sequence.lengths}
        self.sequence = sequence
        # Without windows, the last resume point has all that the earlier ones need.
        self.points = sorted(points - {0}, reverse=True)[: None if blocks.shape.slides else 1]
        self.checking = asyncio.Lock()
        self.intact: _Generations | None = None
        """The pages that have passed the check."""
        self._blocks = blocks
        self._keys = b""
        self._lock = threading.Lock()

    def keys(self, point: int) -> bytes:
        """Blocks."""
        with self._lock:
            prefix = self.sequence.prefix
            self._keys = self._keys or self._blocks.keys(prefix.tokens, prefix.salt, self.points[0])
        return self._keys[: point // self._blocks.tokens * KEY_BYTES]


@dataclass
class _Snapshot:
    """Where some resume points of a sequence were in the pool."""

    tables: dict[int, PageTables]
    generations: _Generations


class Saver:
    """Each tier has a queue of its own, so that a slow disk does not hold up host memory."""

    def __init__(
        self, engine: Producer, shards: Sequence[Shard], blocks: Blocks, stores: Sequence[TierStore]
    ) -> None:
        self._engine = engine
        self._blocks = blocks
        self._queues: dict[Mover, dict[str, _Waiting]] = {
            Mover(store, blocks, shards, lanes=1): {} for store in stores
        }
        self._writers: dict[Mover, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    def add(self, sequence: CachedSequence) -> None:
        """It takes the place of the same sequence's earlier state, if that still waits."""
        if not (waiting := _Waiting(sequence, self._blocks)).points:
            return
        for mover, queue in self._queues.items():
            queue[sequence.id] = waiting
            if len(queue) > MOST_WAITING:
                del queue[next(iter(queue))]
                mover.store.counters.dropped()
            if mover not in self._writers:
                self._writers[mover] = self._tasks.spawn(self._write_all(mover, queue))

    async def flush(self) -> None:
        while self._writers:
            await asyncio.wait(self._writers.values())

    async def close(self) -> None:
        """What has not been written is dropped."""
        queues, self._queues = self._queues, {}
        await self._tasks.cancel()
        self._writers.clear()
        for mover in queues:
            mover.close()

    async def _write_all(self, mover: Mover, queue: dict[str, _Waiting]) -> None:
        while queue:
            try:
                await self._write(mover, queue.pop(next(iter(queue))))
            except _Dropped:
                mover.store.counters.dropped()
            except Exception:  # A device's errors have no narrower type.
                log.exception("a write to the %s tier failed", mover.store.name)
                mover.store.counters.dropped()
        del self._writers[mover]

    async def _write(self, mover: Mover, waiting: _Waiting) -> None:
        store, snapshot = mover.store, self._snapshot(waiting)
        for point, tables in snapshot.tables.items():
            found = await mover.call(lambda: store.find(waiting.keys(point)))  # noqa: B023
            if found.lacking or found.lacks_window:
                await self._check(waiting, snapshot)
            for blocks in found.lacking:
                write = partial(store.write, found, blocks)
                if not await self._copy(mover, snapshot, self._blocks.run(tables, blocks), write):
                    return
            if found.lacks_window:
                write = partial(store.write_window, found)
                await self._copy(mover, snapshot, self._blocks.window(tables, point), write)

    def _snapshot(self, waiting: _Waiting) -> _Snapshot:
        snapshot = _Snapshot({}, {plane.name: {} for plane in self._blocks.layout.planes})
        for limit in waiting.points:
            point, tables = self._sealed_hit(waiting.sequence, limit)
            if point:
                snapshot.tables[point] = tables
                for plane, table in tables.items():
                    pages = list(table.values())
                    generations = self._engine.pins[plane].generations(pages)
                    snapshot.generations[plane].update(zip(pages, generations, strict=True))
        return snapshot

    def _sealed_hit(self, sequence: CachedSequence, limit: int) -> tuple[int, PageTables]:
        """An engine may cache pages that a queued step has yet to write. Those have no seal."""
        while True:
            point, tables = sequence.find(limit)
            unsealed = [
                index * self._blocks.layout[plane].page_tokens
                for plane, table in tables.items()
                for index, sealed in zip(
                    table, self._engine.seals.sealed(plane, list(table.values())), strict=True
                )
                if not sealed
            ]
            if not unsealed:
                return point, tables
            limit = min(unsealed)

    async def _check(self, waiting: _Waiting, snapshot: _Snapshot) -> None:
        """A page computed from a damaged one has a good digest, and must not outlive the evidence."""
        async with waiting.checking:
            if waiting.intact == snapshot.generations:
                return
            for plane, generations in snapshot.generations.items():
                pages, count = (
                    list(generations),
                    max(1, _CHECK_BYTES // self._blocks.layout[plane].page_bytes),
                )
                for first in range(0, len(pages), count):
                    some = {plane: pages[first : first + count]}
                    if damaged := await self._engine.seals.damaged(some):
                        self._engine.recheck(damaged)
                        raise _Dropped
                    self._require_unchanged(snapshot, some)
            waiting.intact = snapshot.generations

    async def _copy(
        self, mover: Mover, snapshot: _Snapshot, piece: Piece, write: Callable[[bytes, Bytes], bool]
    ) -> bool:
        """The digests are those of the first seal, so damage during the copy shows when it is loaded."""
        if not piece.pages:  # Every plane slides.
            return await mover.call(partial(write, b"", np.empty(0, np.uint8)))
        digests = {
            plane: await self._engine.seals.digests(plane, pages) for plane, pages in piece.pages.items()
        }
        data = await mover.copy(piece)
        self._require_unchanged(snapshot, piece.pages)
        return await mover.call(partial(write, self._blocks.pack_digests(piece, digests), data))

    def _require_unchanged(self, snapshot: _Snapshot, pages: Pages) -> None:
        for plane, some in pages.items():
            if self._engine.pins[plane].generations(some) != [
                snapshot.generations[plane][page] for page in some
            ]:
                raise _Dropped
