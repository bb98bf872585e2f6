"""Makes a sink's handoffs wait for room in their source's share of the pool."""

import asyncio
from bisect import insort
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from transfer.handoff.peer import HandoffFailed
from transfer.pages.fair_queue import FairQueue
from transfer.protocol.messages import Cause
from transfer.protocol.shares import Shares

_FEE_TOKENS = 256


@dataclass(eq=False)
class _Entry:
    weight: float
    let_in: asyncio.Future[bool]
    rank: tuple[int, int] = (0, 0)


@dataclass
class _Line:
    waiting: list[_Entry] = field(default_factory=list)
    running: set[_Entry] = field(default_factory=set)
    turns: FairQueue = field(default_factory=lambda: FairQueue(_FEE_TOKENS))


class ShareQueue:
    """Quarantined pages count against the share too, so that one stopped source cannot fill the pool."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._lines: dict[str, _Line] = {}

    @asynccontextmanager
    async def enter(
        self, source: str, pages: Mapping[str, int], priority: int, tenant: str, tokens: int
    ) -> AsyncIterator[Callable[[], None]]:
        """Wait for room for the handoff in the block. Call the result once its pages are settled."""
        entry = _Entry(self._shares.weight(pages), asyncio.get_running_loop().create_future())
        line = self._lines.setdefault(source, _Line())
        entry.rank = priority, line.turns.take(entry, tenant, tokens)
        insort(line.waiting, entry, key=lambda other: other.rank)
        leave = partial(self._leave, source, entry)
        try:
            self._admit(source)
            try:
                if not await asyncio.shield(entry.let_in):
                    raise HandoffFailed(Cause.BUSY, "this source's share of the pool is in quarantine")
            except asyncio.CancelledError:
                if entry in line.running:
                    leave()
                raise
            yield leave
        finally:
            line.running.discard(entry)
            if not entry.let_in.done():
                line.waiting.remove(entry)
                line.turns.forget(entry)
            self._admit(source)

    def _leave(self, source: str, entry: _Entry) -> None:
        self._shares.give_back(source, entry)
        self._admit(source)

    def _admit(self, source: str) -> None:
        if (line := self._lines.get(source)) is None:
            return
        while line.waiting:
            entry = line.waiting[0]
            if let_in := self._shares.take(source, entry, entry.weight):
                line.running.add(entry)
            elif line.running:
                return
            # With nothing running, only quarantined pages are in the way, and those may never come back.
            line.waiting.pop(0).let_in.set_result(let_in)
            line.turns.serve(entry)
        if not line.running:
            del self._lines[source]
