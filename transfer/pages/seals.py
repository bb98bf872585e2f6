"""Each page's digest from its first seal, which a prefix hit and a handoff are both checked against."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt

from transfer.pages.reservations import Pins

log = logging.getLogger(__name__)

Pages = Mapping[str, Sequence[int]]
"""Some pages of each plane."""

Digests = npt.NDArray[np.uint64]
_Numbers = npt.NDArray[np.int64]

_GATHER_SECONDS = 0.05
"""For how long pages may wait for others to be sealed with. Decoding fills them one or two at a time."""


class Digester(Protocol):
    """One shard's memory."""

    def fence(self) -> Awaitable[None]:
        """Mark, now, the work that the engine has queued; the result ends once that work has."""

    def digests(self, plane: str, pages: Sequence[int]) -> Awaitable[Digests]: ...


async def take_digests(shards: Sequence[Digester], plane: str, pages: Sequence[int], aliases: int) -> Digests:
    """A row for each shard. Each run of `aliases` shards is one memory, and is digested once."""
    taken = await asyncio.gather(*(shard.digests(plane, pages) for shard in shards[::aliases]))
    return np.array(taken, dtype="<u8").repeat(aliases, axis=0)


class _Records:
    """One plane's. A record holds for as long as its page has the same generation."""

    def __init__(self, pins: Pins, shards: int) -> None:
        self._pins = pins
        self.generations = np.full(pins.size, -1, dtype=np.int64)
        self.reported = np.full(pins.size, -1, dtype=np.int64)
        """The generation in which each page was last reported as damaged."""
        self.batches = np.full(pins.size, -1, dtype=np.int64)
        self.digests = np.zeros((shards, pins.size), dtype="<u8")

    def current(self, pages: _Numbers) -> _Numbers:
        return np.array(self._pins.generations(pages.tolist()), dtype=np.int64)

    def has(self, pages: _Numbers) -> npt.NDArray[np.bool_]:
        return np.equal(self.generations[pages], self.current(pages))


class Seals:
    """For all of an engine's pools. Called on the event loop; the shards take the digests off it."""

    def __init__(
        self, pins: Mapping[str, Pins], shards: Sequence[Digester], aliases: Mapping[str, int] | None = None
    ) -> None:
        """`aliases` has each plane's `Plane.aliases`, if any is above 1."""
        self.damaged_pages = 0
        self._shards = shards
        self._aliases = aliases or {}
        self._records = {plane: _Records(pool, len(shards)) for plane, pool in pins.items()}
        self._batch = 0
        self._due: dict[str, list[int]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._sealing: dict[int, asyncio.Task[None]] = {}

    @property
    def busy(self) -> bool:
        """Whether some page has yet to get its digest."""
        return bool(self._due or self._sealing)

    def sealed(self, plane: str, pages: Sequence[int]) -> npt.NDArray[np.bool_]:
        """Whether each page has a seal, or is due one, in its present generation."""
        return self._records[plane].has(np.array(pages, dtype=np.int64))

    def add(self, plane: str, pages: Sequence[int]) -> int:
        """Soon seal those that are not sealed, and return how many. Their last writes must be queued."""
        records, numbers = self._records[plane], np.array(pages, dtype=np.int64)
        if len(new := numbers[~records.has(numbers)]):
            records.generations[new], records.batches[new] = records.current(new), self._batch
            self._due.setdefault(plane, []).extend(new.tolist())
            self._timer = self._timer or asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.flush)
        return len(new)

    def flush(self) -> None:
        """Begin now with all that was added."""
        if self._timer:
            self._timer.cancel()
            due, self._due, self._timer = self._due, {}, None
            fences = [shard.fence() for shard in self._shards]
            self._sealing[self._batch] = asyncio.create_task(self._seal(self._batch, due, fences))
            self._batch += 1

    def record(self, plane: str, pages: Sequence[int], digests: Digests) -> None:
        """Seal pages that came from elsewhere with each shard's digests, by which they are verified."""
        records, numbers = self._records[plane], np.array(pages, dtype=np.int64)
        records.generations[numbers], records.batches[numbers] = records.current(numbers), -1
        records.digests[:, numbers] = digests

    async def digests(self, plane: str, pages: Sequence[int]) -> Digests:
        """A row for each shard. A page that is not sealed is digested as it is now, so fence first."""
        records, numbers = self._records[plane], np.array(pages, dtype=np.int64)
        sealed = records.has(numbers)
        await self._wait(records.batches[numbers[sealed]])
        digests = records.digests[:, numbers]
        if not sealed.all():
            digests[:, ~sealed] = await self._take(plane, numbers[~sealed])
        return digests

    async def damaged(self, pages: Pages) -> dict[str, list[int]]:
        """The sealed pages among these that no longer match. One that gets a new owner meanwhile is not."""
        checks = [self._differing(plane, np.array(some, dtype=np.int64)) for plane, some in pages.items()]
        damaged = {}
        for plane, (differing, generations) in zip(pages, await asyncio.gather(*checks), strict=True):
            if found := differing[self._records[plane].current(differing) == generations].tolist():
                damaged[plane] = found
        return damaged

    def report(self, damaged: Pages) -> None:
        """Count and log each page once, however many checks find it."""
        counts = []
        for plane, pages in damaged.items():
            records, numbers = self._records[plane], np.array(pages, dtype=np.int64)
            if new := int((records.reported[numbers] != records.generations[numbers]).sum()):
                records.reported[numbers] = records.generations[numbers]
                self.damaged_pages += new
                counts.append(f"{new} in plane {plane}")
        if counts:
            log.warning(
                "cached pages no longer match their digests (%s); they and all that follows from them "
                "will be computed again. If this recurs, test the device's memory",
                ", ".join(counts),
            )

    async def _differing(self, plane: str, pages: _Numbers) -> tuple[_Numbers, _Numbers]:
        records = self._records[plane]
        pages = np.unique(pages[records.has(pages)])
        generations = records.generations[pages]
        await self._wait(records.batches[pages])
        differs = (await self._take(plane, pages) != records.digests[:, pages]).any(axis=0)
        return pages[differs], generations[differs]

    async def _wait(self, batches: _Numbers) -> None:
        numbers = set(batches.tolist())
        if self._batch in numbers:
            self.flush()
        if tasks := [task for number, task in self._sealing.items() if number in numbers]:
            await asyncio.wait(tasks)

    async def _take(self, plane: str, pages: _Numbers) -> Digests:
        if not len(pages):
            return np.zeros((len(self._shards), 0), dtype="<u8")
        return await take_digests(self._shards, plane, pages.tolist(), self._aliases.get(plane, 1))

    async def _seal(self, batch: int, due: Pages, fences: Iterable[Awaitable[None]]) -> None:
        try:
            await asyncio.gather(*fences)
            await asyncio.gather(*(self._seal_plane(batch, plane, pages) for plane, pages in due.items()))
        except Exception:  # A device's errors have no narrower type.
            log.exception("pages could not be sealed, so they will fail their next check")
        finally:
            del self._sealing[batch]

    async def _seal_plane(self, batch: int, plane: str, pages: Sequence[int]) -> None:
        records, numbers = self._records[plane], np.array(pages, dtype=np.int64)
        numbers = numbers[records.has(numbers)]
        digests = await self._take(plane, numbers)
        # A page may have been given to a new owner, and sealed again.
        ours = records.batches[numbers] == batch
        records.digests[:, numbers[ours]] = digests[:, ours]
