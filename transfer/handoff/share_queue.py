"""Makes a sink's handoffs wait until they fit their source's share of the pool."""

import asyncio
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
    admitted: asyncio.Future[bool]
    finish_time: int = 0
    """Virtual: the fair queue gives it."""


@dataclass
class _Queue:
    waiting: list[_Entry] = field(default_factory=list)
    running: set[_Entry] = field(default_factory=set)
    fair_queue: FairQueue[_Entry] = field(default_factory=lambda: FairQueue(_FEE_TOKENS))


class ShareQueue:
    """Quarantined pages count against the share too, so that one stopped source cannot fill the pool."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._queues: dict[str, _Queue] = {}

    @asynccontextmanager
    async def enter(
        self, source: str, pages: Mapping[str, int], priority: int, tenant: str, tokens: int
    ) -> AsyncIterator[Callable[[], None]]:
        """Wait until the handoff in the block fits. Call the result once its pages are settled."""
        entry = _Entry(self._shares.weight(pages), asyncio.get_running_loop().create_future())
        queue = self._queues.setdefault(source, _Queue())
        for each, finish_time in queue.fair_queue.take(entry, tenant, tokens, priority).items():
            each.finish_time = finish_time
        queue.waiting.append(entry)
        queue.waiting.sort(key=lambda each: each.finish_time)
        leave = partial(self._leave, source, entry)
        try:
            self._admit(source)
            try:
                if not await asyncio.shield(entry.admitted):
                    raise HandoffFailed(Cause.BUSY, "this source's share of the pool is in quarantine")
            except asyncio.CancelledError:
                if entry in queue.running:
                    leave()
                raise
            yield leave
        finally:
            queue.running.discard(entry)
            if not entry.admitted.done():
                queue.waiting.remove(entry)
                queue.fair_queue.forget(entry)
            self._admit(source)

    def _leave(self, source: str, entry: _Entry) -> None:
        self._shares.give_back(source, entry)
        self._admit(source)

    def _admit(self, source: str) -> None:
        if (queue := self._queues.get(source)) is None:
            return
        while queue.waiting:
            entry = queue.waiting[0]
            if admitted := self._shares.take(source, entry, entry.weight):
                queue.running.add(entry)
            elif queue.running:
                return
            # With nothing running, only quarantined pages are in the way, and those may never come back.
            queue.waiting.pop(0).admitted.set_result(admitted)
            queue.fair_queue.serve(entry)
            queue.fair_queue.forget(entry)
        if not queue.running:
            del self._queues[source]
