"""Finds a prompt in the tiers, and fills a reservation from them: all planes of a resume point, or none."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from transfer.pages.reservations import Committed, Reservation
from transfer.pages.seals import Seals
from transfer.rpc.tasks import Tasks
from transfer.tiers.blocks import Blocks, Piece
from transfer.tiers.counters import Fault
from transfer.tiers.mover import Damaged, Gone, Mover
from transfer.tiers.store import Found, Run, TierStore
from transfer.transports.shard import Shard

log = logging.getLogger(__name__)

STALL_SECONDS = 10.0
"""A request waits so long for a lookup, or for the next piece of a load. Then it computes its prompt."""
_LANES = 2


class Consumer(Protocol):
    """What a load needs of an engine."""

    seals: Seals

    def quarantine(self, reservation: Reservation) -> None: ...

    def refuse_oversized(self) -> None: ...

    def release(self, reservation: Reservation) -> None: ...


@dataclass(frozen=True)
class TierHit:
    """What the tiers had of a prompt when they were asked."""

    length: int = 0
    """The last resume point that one of them had whole."""
    limit: int = 0
    """The last that was asked for."""
    found: Mapping[Mover, Found] = field(default_factory=dict)
    """The fastest tier first."""


@dataclass
class _Load:
    left: deque[tuple[Mover, Run, Piece]]
    filled: int = 0
    reading: list[Mover] = field(default_factory=list)

    def fail(self) -> None:
        self.left.clear()


class Loader:
    def __init__(
        self, engine: Consumer, shards: Sequence[Shard], blocks: Blocks, stores: Sequence[TierStore]
    ) -> None:
        self._engine = engine
        self._shards = shards
        self._blocks = blocks
        self._movers = [Mover(store, blocks, shards, _LANES) for store in stores]
        self._stalled: dict[asyncio.Future[Any], Sequence[Mover]] = {}
        """Calls that were given up and have not ended. Until they have, their tiers are not asked."""
        self._quarantined_at: dict[int, float] = {}
        self._tasks = Tasks()

    @property
    def quarantine_seconds(self) -> float:
        """For how long the oldest load that was given up has kept its pages."""
        return next((time.monotonic() - since for since in self._quarantined_at.values()), 0.0)

    async def find(self, tokens: Sequence[int], salt: bytes, length: int) -> TierHit:
        """Look up the first `length` of a sequence's `tokens`."""
        limit = self._blocks.last_point(length, len(tokens))
        movers = [each for each in self._movers if not any(each in some for some in self._stalled.values())]
        if not limit or not movers:
            return TierHit(0, limit)
        keys = await asyncio.to_thread(self._blocks.keys, tokens, salt, limit)
        lookups = {mover: mover.call(partial(mover.store.find, keys)) for mover in movers}
        await asyncio.wait(lookups.values(), timeout=STALL_SECONDS)
        found = {}
        for mover, lookup in lookups.items():
            if lookup.done():
                found[mover] = lookup.result()
            else:
                self._note_stall(lookup, [mover])
        most = max((each.resumable for each in found.values()), default=0)
        return TierHit(most * self._blocks.tokens, limit, found)

    async def load(self, hit: TierHit, reservation: Reservation, cached: int) -> Committed | None:
        """Takes over a reservation of `hit.length` tokens, of which the pool had `cached`. May be cancelled.

        With None, the reservation is released in due course, and nothing of it is cached.
        """
        began, load = time.monotonic(), _Load(deque(self._pieces(hit, reservation)))
        # Pages may have left the pool while the request waited.
        cached = min([cached, *(piece.first_block * self._blocks.tokens for _, _, piece in load.left)])
        if load.left and not await self._wait(load, reservation):
            self.count_miss(hit, cached)
            return None
        self._count(hit, cached, hit.length, time.monotonic() - began)
        return Committed(reservation, hit.length)

    def count_miss(self, hit: TierHit, cached: int) -> None:
        """The tiers have given none of the tokens that the pool lacked."""
        self._count(hit, cached, 0, 0.0)

    async def close(self) -> None:
        await self._tasks.cancel()
        for mover in self._movers:
            mover.close()

    def _pieces(self, hit: TierHit, reservation: Reservation) -> list[tuple[Mover, Run, Piece]]:
        """Those with pages that the pool lacks, each from the fastest tier that has it."""
        pieces, start, stop = [], 0, hit.length // self._blocks.tokens
        for mover, found in hit.found.items():
            for run in found.runs:
                if blocks := range(start, min(stop, run.blocks.stop)):
                    whole, start = self._blocks.run(reservation.empty, blocks), blocks.stop
                    pieces += [(mover, run, piece) for piece in whole.split(mover.piece_blocks)]
        for mover, found in hit.found.items():
            if found.window and found.resumable == stop:
                pieces.append((mover, found.window, self._blocks.window(reservation.empty, hit.length)))
                break
        return [each for each in pieces if not each[2].is_empty]

    async def _wait(self, load: _Load, reservation: Reservation) -> bool:
        """Whether the reservation is filled. If not, it is released once no more bytes can land in it."""
        filling, pieces, filled = self._tasks.spawn(self._fill(load)), len(load.left), -1
        try:
            while not filling.done() and load.filled > filled:
                filled = load.filled
                await asyncio.wait([filling], timeout=STALL_SECONDS)
        except asyncio.CancelledError:
            self._give_up(load, reservation, filling)
            raise
        if not filling.done():
            self._note_stall(filling, list(dict.fromkeys(load.reading)))
        elif load.filled == pieces:
            return True
        self._give_up(load, reservation, filling)
        return False

    def _give_up(self, load: _Load, reservation: Reservation, filling: asyncio.Task[None]) -> None:
        load.fail()
        if filling.done():
            self._engine.release(reservation)
        else:
            self._engine.quarantine(reservation)
            self._tasks.spawn(self._end_quarantine(reservation, filling))

    async def _end_quarantine(self, reservation: Reservation, filling: asyncio.Task[None]) -> None:
        """Most end in a moment. Once one has lasted, work that needs its pages is better off elsewhere."""
        self._quarantined_at[id(reservation)] = time.monotonic()
        while not (await asyncio.wait([filling], timeout=STALL_SECONDS))[0]:
            self._engine.refuse_oversized()
        del self._quarantined_at[id(reservation)]
        self._engine.release(reservation)

    async def _fill(self, load: _Load) -> None:
        try:
            # A step that is still queued may write to these pages, for their last owner.
            await asyncio.gather(*(shard.fence() for shard in self._shards))
        except Exception:  # A device's errors have no narrower type.
            log.exception("the fence before a load from a tier failed, so the prompt is computed")
            load.fail()
        await asyncio.gather(*(self._fill_lane(load) for _ in range(_LANES)))

    async def _fill_lane(self, load: _Load) -> None:
        while load.left:
            mover, run, piece = load.left.popleft()
            load.reading.append(mover)
            try:
                for plane, digests in (await mover.load(run, piece)).items():
                    self._engine.seals.record(plane, piece.present(plane), digests)
                load.filled += 1
            except Gone:
                load.fail()
            except Damaged:
                load.fail()
                await mover.call(partial(mover.store.reject, run))
            except Exception:  # A device's errors have no narrower type.
                log.exception("a load from the %s tier failed, so the prompt is computed", mover.store.name)
                load.fail()
            load.reading.remove(mover)

    def _note_stall(self, call: asyncio.Future[Any], movers: Sequence[Mover]) -> None:
        for mover in movers:
            if not any(mover in some for some in self._stalled.values()):
                mover.store.counters.fault(
                    Fault.STALLED,
                    f"it has not answered for {STALL_SECONDS:g} s; prompts are computed until it does",
                )
        self._stalled[call] = movers
        call.add_done_callback(self._stalled.pop)

    def _count(self, hit: TierHit, start: int, end: int, seconds: float) -> None:
        """Tokens `start` to `end` were loaded. A tier is asked for what the faster ones lack."""
        tokens, total = self._blocks.tokens, max(1, end - start)
        for mover, found in hit.found.items():
            if start < hit.limit:
                has = found.runs[-1].blocks.stop * tokens if found.runs else 0
                loaded = max(0, min(end, has) - start)
                mover.store.counters.looked_up(hit.limit - start, loaded, seconds * loaded / total)
                start += loaded
