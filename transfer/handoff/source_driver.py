"""Carries out the source's commands against an engine and its shards. Knows no socket."""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

from transfer.handoff.device_waits import DeviceWaits
from transfer.pages.layout import Layout
from transfer.pages.reservations import Busy, JobFailure, Pins, PrefillJob, Progress
from transfer.pages.seals import Pages, Seals
from transfer.protocol.handshake import Greeting
from transfer.protocol.messages import Abort, Cause, Commit, Confirm, LeaseId, Offer, Open, ToSink
from transfer.protocol.offer_digests import Contents
from transfer.protocol.source import Command, Compute, Seal, Source, StopComputing
from transfer.rpc.tasks import Tasks
from transfer.transports.shard import Shard

log = logging.getLogger(__name__)


class Producer(Protocol):
    """What a source needs of an engine."""

    layout: Layout
    pins: Mapping[str, Pins]
    seals: Seals

    def prefill(self, job: PrefillJob) -> None: ...

    def cancel(self, id: str) -> None: ...

    def recheck(self, pages: Pages) -> None: ...


class SourceDriver:
    def __init__(self, me: Greeting, engine: Producer, shards: Sequence[Shard], peer_share: float) -> None:
        self.source = Source(me, engine.layout, engine.pins, peer_share)
        self.damaged_in_a_row = 0
        """Leases that sinks have aborted as damaged since the last commit, less those of a known cause."""
        self._known_damage: set[tuple[str, int, int]] = set()
        """The plane, number and generation of each damaged page behind those leases."""
        self.device_waits = DeviceWaits()
        self._engine = engine
        self._shards = shards
        self._senders: dict[LeaseId, Callable[[ToSink], None]] = {}
        self._tenants: dict[LeaseId, str] = {}
        self._tasks = Tasks()

    def open(self, request: Open, send: Callable[[ToSink], None], tenant: str = "") -> None:
        """`send` gets the lease's messages, the last a Confirm or an Abort. Call `abort` when done."""
        if request.lease in self._senders:
            send(Abort(request.lease, Cause.FAILED, "the lease is open already"))
            return
        self._senders[request.lease], self._tenants[request.lease] = send, tenant
        self._run(self.source.receive(request))

    def receive(self, message: Commit | Abort) -> None:
        if isinstance(message, Abort) and message.cause is Cause.DAMAGED:
            self._recheck(message.lease)
        self._run(self.source.receive(message))

    def abort(self, lease: LeaseId, cause: Cause, detail: str = "") -> None:
        """End a lease if it has not ended."""
        self._run(self.source.abort(lease, cause, detail))
        self._senders.pop(lease, None)
        self._tenants.pop(lease, None)

    def abort_all(self, detail: str) -> None:
        """The sinks hear first, since an engine that has failed may fail again when its jobs are ended."""
        leases = list(self.source.leases)
        for lease in leases:
            self._senders.pop(lease)(Abort(lease, Cause.FAILED, detail))
        # The latest first, or the end of one would start another.
        for lease in reversed(leases):
            self.abort(lease, Cause.FAILED, detail)

    async def close(self) -> None:
        await self._tasks.cancel()

    def _run(self, commands: Iterable[Command]) -> None:
        for command in commands:
            lease = command.lease
            match command:
                case Compute(_, prefix, priority, next_token, sampling):
                    reports = partial(self._computed, lease), partial(self._failed, lease)
                    tenant = self._tenants.get(lease, "")
                    job = PrefillJob(str(lease), prefix, priority, *reports, tenant, next_token, sampling)
                    self._engine.prefill(job)
                case StopComputing():
                    self._engine.cancel(str(lease))
                case Seal():
                    self._tasks.spawn(self._seal(command, [shard.fence() for shard in self._shards]))
                case _:
                    if isinstance(command, Confirm):
                        self.damaged_in_a_row = 0
                        self._known_damage.clear()
                    if send := self._senders.get(lease):
                        send(command)

    def _computed(self, lease: LeaseId, progress: Progress) -> None:
        self._run(self.source.computed(lease, progress))

    def _failed(self, lease: LeaseId, failure: JobFailure) -> None:
        cause = Cause.BUSY if isinstance(failure, Busy) else Cause.FAILED
        self._run(self.source.abort(lease, cause, failure.detail))

    async def _seal(self, seal: Seal, fences: Sequence[Awaitable[None]]) -> None:
        try:
            await self.device_waits.timed(asyncio.gather(*fences))
            for offer in seal.offers:
                if seal.lease not in self.source.leases:
                    return
                contents = await self.device_waits.timed(self._contents(offer, seal.length))
                self._run(self.source.sealed(seal.lease, offer.number, contents))
                # Pages that are sealed already need no wait. Let the sink read while the rest are offered.
                await asyncio.sleep(0)
        except Exception as error:
            log.exception("lease %s could not be sealed", seal.lease)
            self._failed(seal.lease, JobFailure(f"the source could not seal its pages: {error}"))

    async def _contents(self, offer: Offer, length: int) -> Contents:
        """Full pages keep the digests of their first seal, so the sink sees damage that came since."""
        seals, full = self._engine.seals, length // self._engine.layout[offer.plane].page_tokens
        seals.add(offer.plane, offer.pages[: bisect_left(offer.indexes, full)])
        return [row.tobytes() for row in await seals.digests(offer.plane, offer.pages)]

    def _recheck(self, id: LeaseId) -> None:
        """The damage may be in this worker's cache, and not have happened on the way."""
        if lease := self.source.leases.get(id):
            pages = lease.pinned()
            self._engine.recheck(pages)
            for plane, some in pages.items():
                self._engine.pins[plane].pin(some)
            self._tasks.spawn(self._count_damage(pages))
        else:
            self.damaged_in_a_row += 1

    async def _count_damage(self, pinned: Pages) -> None:
        """Leases that shared one damaged page are one fault. Memory that keeps failing gives new ones."""
        pins, found = self._engine.pins, set[tuple[str, int, int]]()
        try:
            for plane, pages in (await self.device_waits.timed(self._engine.seals.damaged(pinned))).items():
                generations = zip(pages, pins[plane].generations(pages), strict=True)
                found.update((plane, page, generation) for page, generation in generations)
        except Exception:  # A device's errors have no narrower type.
            log.exception("the pages of a damaged lease could not be checked")
        finally:
            for plane, some in pinned.items():
                pins[plane].unpin(some)
        self.damaged_in_a_row += not (found and found <= self._known_damage)
        self._known_damage |= found
