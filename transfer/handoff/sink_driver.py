"""Carries out the sink's commands against an engine, its shards and its peers."""

import asyncio
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

import grpc

from protos import handoff_pb2 as pb
from transfer.handoff.device_waits import DeviceWaits
from transfer.handoff.metrics import QUARANTINE, TransferMetrics
from transfer.handoff.peer import HandoffFailed, Peer
from transfer.handoff.peers import Peers
from transfer.pages.layout import Layout
from transfer.pages.reservations import Committed, Reservation
from transfer.pages.seals import Digests, Seals, take_digests
from transfer.protocol import wire
from transfer.protocol.messages import Cause, LeaseId, Open, ToSource
from transfer.protocol.settings import HandoffSettings
from transfer.protocol.sink import Command, Deliver, Digest, Fail, Fence, Quarantine, Read, Release, Sink
from transfer.rpc.channels import Outbox, describe
from transfer.rpc.tasks import Tasks
from transfer.rpc.tracing import Origin
from transfer.transports.shard import Shard

_CONNECTION_FAULTS = {Cause.MISMATCH, Cause.UNREACHABLE, Cause.SILENT}


class Consumer(Protocol):
    """What a sink needs of an engine."""

    layout: Layout
    seals: Seals

    def quarantine(self, reservation: Reservation) -> None: ...

    def refuse_oversized(self) -> None: ...

    def release(self, reservation: Reservation) -> None: ...


@dataclass
class _PullContext:
    """What a pull needs besides its state, which the machine has."""

    peer: Peer
    result: asyncio.Future[Committed | Fail]
    on_settled: Callable[[], None]
    origin: Origin
    outbox: Outbox[ToSource] = field(default_factory=Outbox)
    reads: int = 0
    read_began: float = 0.0
    """When its latest read began."""
    progressed: float = 0.0
    """When its reads last came nearer to their end."""
    quarantined: Reservation | None = None
    failed_at: float = 0.0

    def now(self) -> float:
        """Deadlines go by the event loop's clock. Metrics do not, since it may count whole milliseconds."""
        return self.result.get_loop().time()


class SinkDriver:
    def __init__(
        self,
        sink: Sink,
        engine: Consumer,
        shards: Sequence[Shard],
        peers: Peers,
        settings: HandoffSettings,
        metrics: TransferMetrics,
    ) -> None:
        self.device_waits = DeviceWaits()
        self._sink = sink
        self._engine = engine
        self._shards = shards
        self._peers = peers
        self._settings = settings
        self._metrics = metrics
        self._pulls: dict[LeaseId, _PullContext] = {}
        self._tasks = Tasks()

    async def pull(
        self,
        peer: Peer,
        reservation: Reservation,
        priority: int,
        on_settled: Callable[[], None],
        origin: Origin,
    ) -> Committed:
        """One attempt, which takes over the reservation. Raises `HandoffFailed`, and may be cancelled.

        `on_settled` is called once the pages are delivered or released, which a quarantine may delay.
        """
        try:
            lease, commands = self._sink.open(peer.terms, reservation, priority)
        except ValueError:
            self._engine.release(reservation)
            on_settled()
            raise
        pull = self._pulls[lease] = _PullContext(
            peer, asyncio.get_running_loop().create_future(), on_settled, origin
        )
        opened = pull.now()
        self._run(commands, pull)
        self._tasks.spawn(self._converse(lease, pull))
        try:
            result = await asyncio.shield(pull.result)
        except asyncio.CancelledError:
            self._abort(lease, Cause.CANCELLED)
            if isinstance(pull.result.result(), Committed):
                self._engine.release(reservation)
            raise
        if isinstance(result, Fail):
            raise HandoffFailed(result.cause, result.detail)
        return replace(result, compute_seconds=max(0.0, pull.read_began - opened))

    def stuck(self, seconds: float) -> Counter[str]:
        """For each plane, the pages that have been in quarantine for longer than `seconds`."""
        pages: Counter[str] = Counter()
        for pull in self._pulls.values():
            if pull.quarantined and pull.now() - pull.failed_at > seconds:
                pages.update({plane: len(table) for plane, table in pull.quarantined.empty.items()})
        return pages

    async def close(self) -> None:
        await self._tasks.cancel()

    def _abort(self, lease: LeaseId, cause: Cause, detail: str = "") -> None:
        if pull := self._pulls.get(lease):
            self._run(self._sink.abort(lease, cause, detail), pull)

    def _run(self, commands: Iterable[Command], pull: _PullContext) -> None:
        for command in commands:
            match command:
                case Fence(lease):
                    self._tasks.spawn(self._fence(lease, pull, [shard.fence() for shard in self._shards]))
                case Read():
                    self._tasks.spawn(self._read(command, pull))
                case Digest():
                    self._tasks.spawn(self._digest(command, pull))
                case Deliver(lease, committed):
                    pull.result.set_result(committed)
                    self._pulls.pop(lease).on_settled()
                case Fail(_, cause):
                    pull.result.set_result(command)
                    if cause in _CONNECTION_FAULTS:
                        self._peers.drop(pull.peer)
                case Quarantine(_, reservation):
                    self._engine.quarantine(reservation)
                    self._metrics.trips.labels(QUARANTINE).inc()
                    pull.quarantined, pull.failed_at = reservation, pull.now()
                    self._tasks.spawn(self._watch_quarantine(command.lease))
                case Release(lease, reservation):
                    self._engine.release(reservation)
                    self._pulls.pop(lease).on_settled()
                case _:
                    pull.outbox.put(command)

    async def _watch_quarantine(self, lease: LeaseId) -> None:
        """Most end in a moment. Once one has lasted, work that needs its pages is better off elsewhere."""
        await asyncio.sleep(self._settings.silence_seconds)
        while lease in self._pulls:
            self._engine.refuse_oversized()
            await asyncio.sleep(self._settings.heartbeat_seconds)

    async def _fence(self, lease: LeaseId, pull: _PullContext, fences: Sequence[Awaitable[None]]) -> None:
        try:
            await self.device_waits.timed(asyncio.gather(*fences))
        except Exception as error:
            self._abort(lease, Cause.FAILED, f"the sink's fence failed: {error}")
        else:
            self._run(self._sink.fenced(lease), pull)

    async def _read(self, read: Read, pull: _PullContext) -> None:
        offer, peer = read.offer, pull.peer
        began = pull.read_began = pull.now()
        if not pull.reads:
            pull.progressed = began
        pull.reads += 1
        share_before = peer.clock.begin(time.monotonic())
        plane = self._engine.layout[offer.plane]
        transports = peer.transports[:: plane.aliases]
        # One shard's failure does not end its siblings' reads, so wait for all.
        reads = (transport.read(offer, read.pages) for transport in transports)
        errors = [
            error for error in await asyncio.gather(*reads, return_exceptions=True) if error is not None
        ]
        pull.reads -= 1
        self._note_progress(peer, began, pull.now())
        seconds = peer.clock.end(time.monotonic(), share_before)
        moved = 0 if errors else len(read.pages) * plane.page_bytes * len(transports)
        peer.read_bytes += moved
        if not pull.origin.is_probe:
            self._metrics.read_seconds.labels(plane.role, peer.transport).inc(seconds)
            if not errors:
                self._metrics.bytes.labels(plane.role, peer.transport).inc(moved)
        if errors and peer.transport == "nixl":
            # A NIXL read fails only with its connection.
            self._peers.drop(peer)
        self._run(self._sink.read_ended(offer.lease, offer.number, str(errors[0]) if errors else None), pull)

    def _note_progress(self, peer: Peer, began: float, ended: float) -> None:
        """Reads share a link, so one may wait for others. Those that began long after it are no excuse."""
        for pull in self._pulls.values():
            if pull.peer is peer and began <= pull.read_began + self._settings.silence_seconds:
                pull.progressed = ended

    async def _digest(self, digest: Digest, pull: _PullContext) -> None:
        offer, aliases = digest.offer, self._engine.layout[digest.offer.plane].aliases
        try:
            taken = await self.device_waits.timed(
                take_digests(self._shards, offer.plane, digest.pages, aliases)
            )
        except Exception as error:
            self._abort(offer.lease, Cause.FAILED, f"the sink could not digest its pages: {error}")
        else:
            self._keep_digests(digest, taken)
            contents = [row.tobytes() for row in taken]
            self._run(self._sink.digested(offer.lease, offer.number, contents), pull)

    def _keep_digests(self, digest: Digest, taken: Digests) -> None:
        """They seal the full pages. If they do not match, the pages are freed, which voids the seals."""
        offer = digest.offer
        if pull := self._sink.pulls.get(offer.lease):
            full = pull.reservation.length // self._engine.layout[offer.plane].page_tokens
            count = bisect_left(offer.indexes, full)
            self._engine.seals.record(offer.plane, digest.pages[:count], taken[:, :count])

    async def _converse(self, lease: LeaseId, pull: _PullContext) -> None:
        """Run the lease's stream until the source ends it or falls silent."""
        seconds = self._settings.silence_seconds
        cause, detail = Cause.UNREACHABLE, "the connection to the source was closed"
        try:
            async with asyncio.timeout(seconds) as silence:
                call = pull.peer.stub.Lease()
                speaker = self._tasks.spawn(self._speak(call, pull))
                try:
                    while (received := await call.read()) is not grpc.aio.EOF:
                        # Heartbeats do not make up for reads that hang.
                        silence.reschedule((pull.progressed if pull.reads else pull.now()) + seconds)
                        for message in wire.decode_to_sink(lease, received):
                            self._run(self._sink.receive(message), pull)
                        if received.HasField("abort"):
                            break
                finally:
                    speaker.cancel()
                    call.cancel()
        except TimeoutError:
            cause, detail = Cause.SILENT, f"no progress from the source in {seconds:g} s"
        except grpc.aio.AioRpcError as error:
            detail = describe(error)
        except grpc.aio.UsageError:
            pass
        finally:
            self._abort(lease, cause, detail)

    async def _speak(
        self, call: grpc.aio.StreamStreamCall[pb.SinkMessage, pb.SourceMessage], pull: _PullContext
    ) -> None:
        # If the stream breaks, its reader reports why.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                messages = await pull.outbox.take(self._settings.heartbeat_seconds)
                for encoded in [wire.encode_to_source(message) for message in messages] or [pb.SinkMessage()]:
                    if encoded.HasField("open"):
                        wire.add_origin(encoded.open, pull.origin)
                    await call.write(encoded)
                if any(not isinstance(message, Open) for message in messages):
                    return
