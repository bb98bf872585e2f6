"""A worker's whole part in handoffs, as source and as sink."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import grpc
from prometheus_client import CollectorRegistry

from protos import handoff_pb2 as pb
from protos.handoff_pb2_grpc import add_HandoffServicer_to_server
from transfer.handoff.metrics import COMMITTED, TransferMetrics
from transfer.handoff.peer import HandoffFailed, Peer, connect, is_fallback
from transfer.handoff.peers import Peers
from transfer.handoff.service import Fetch, HandoffService
from transfer.handoff.share_queue import ShareQueue
from transfer.handoff.sink_driver import Consumer, SinkDriver
from transfer.handoff.source_driver import Producer, SourceDriver
from transfer.pages.reservations import CachedPrefix, Committed, NoRoom, Reservation
from transfer.protocol import wire
from transfer.protocol.handshake import Greeting
from transfer.protocol.messages import Cause
from transfer.protocol.settings import HandoffSettings
from transfer.protocol.shares import Shares
from transfer.protocol.sink import Sink
from transfer.rpc import tracing
from transfer.rpc.channels import GRPC, Network
from transfer.rpc.tracing import NO_ORIGIN, Origin
from transfer.transports.shard import Shard

DAMAGED_LIMIT = 5
"""Handoffs in a row that fail their digests before a worker takes the blame."""


class PagedEngine(Producer, Consumer, Protocol):
    identity: Mapping[str, str]


class Handoffs:
    def __init__(
        self,
        incarnation: str,
        engine: PagedEngine,
        shards: Sequence[Shard],
        settings: HandoffSettings,
        registry: CollectorRegistry,
        network: Network = GRPC,
    ) -> None:
        infos = [shard.info for shard in shards]
        ranks = {"digest": infos[0].digest if infos else "", "shards": str(len(shards))}
        self.greeting = Greeting(
            incarnation, {**engine.identity, **engine.layout.fingerprint(), **ranks}, infos
        )
        self._engine = engine
        self._shards = shards
        self._settings = settings
        self._metrics = TransferMetrics(registry)
        self._source = SourceDriver(self.greeting, engine, shards, settings.peer_share)
        self._peers = Peers(
            partial(
                connect,
                me=self.greeting,
                layout=engine.layout,
                shards=shards,
                settings=settings,
                network=network,
            )
        )
        self._sink = SinkDriver(
            Sink(incarnation, engine.layout), engine, shards, self._peers, settings, self._metrics
        )
        self._shares = Shares(engine.pins, settings.peer_share)
        self._share_queue = ShareQueue(self._shares)
        self._damaged_by: list[str] = []

    def serve(self, server: grpc.aio.Server, working: Callable[[], bool], fetch: Fetch | None = None) -> None:
        """Act as a source on `server`. `working` tells whether the worker is healthy."""
        service = HandoffService(
            self.greeting, self._source, self._engine.layout, self._shards, self._settings, working, fetch
        )
        add_HandoffServicer_to_server(service, server)

    @property
    def leases(self) -> int:
        """How many sinks are pulling from this worker."""
        return len(self._source.source.leases)

    @property
    def health_problem(self) -> str | None:
        """Why the worker should be restarted, if it should."""
        if self._source.damaged_in_a_row >= DAMAGED_LIMIT:
            return f"sinks found the pages of its last {self._source.damaged_in_a_row} leases damaged"
        # While all of the damage comes from one source, that source is the suspect.
        if len(self._damaged_by) >= DAMAGED_LIMIT and len(set(self._damaged_by)) > 1:
            return f"its last {len(self._damaged_by)} handoffs, from several sources, arrived damaged"
        # Such pages can never be used again, so only a restart brings them back.
        settings = self._settings
        for seconds, allowed in (
            (settings.silence_seconds, settings.peer_share),
            (settings.quarantine_seconds, 0),
        ):
            if (stuck := self._shares.weight(self._sink.stuck(seconds))) > allowed:
                return f"reads have kept {stuck:.1%} of a plane's pages in quarantine for over {seconds:g} s"
        return None

    @property
    def device_seconds(self) -> float:
        """For how long the oldest fence or digest in progress has gone on."""
        return max(self._source.device_waits.longest_seconds, self._sink.device_waits.longest_seconds)

    def abort_leases(self, detail: str) -> None:
        """Tell every sink, now, to go elsewhere."""
        self._source.abort_all(detail)

    async def pull(
        self,
        address: str,
        lacking: int,
        reserve: Callable[[], Awaitable[Reservation]],
        priority: int = 0,
        origin: Origin = NO_ORIGIN,
        cached: CachedPrefix | None = None,
    ) -> Committed:
        """One attempt to get the pages of about `lacking` tokens from the source at `address`.

        Raises `HandoffFailed`. If it fails or is cancelled, the reservation is released in due course.
        `cached` is what this worker has already, which the source may fetch first.
        """
        outcome: str = Cause.CANCELLED
        span = tracing.Span()
        if not origin.is_probe:
            span = tracing.begin("handoff", origin.traceparent, "client", source=address, tokens=lacking)
        try:
            peer = await self._peers.get(address)
            span.set(transport=peer.transport)
            origin = origin._replace(traceparent=span.traceparent)
            computed = await self._invite(peer, cached, priority, origin) if cached else 0
            committed = await self._pull(peer, lacking, reserve, priority, origin)
        except HandoffFailed as failure:
            outcome = failure.cause
            if failure.cause is Cause.DAMAGED:
                self._damaged_by.append(peer.terms.source)
            raise
        else:
            outcome = COMMITTED
            self._damaged_by.clear()
            return replace(committed, cached_tokens=max(0, committed.cached_tokens - computed))
        finally:
            if not origin.is_probe:
                self._metrics.count_handoff(outcome)
            span.end(outcome, failed=outcome not in (COMMITTED, Cause.CANCELLED))

    async def peer(self, address: str) -> Peer:
        """The connection to the source at `address`. Raises `HandoffFailed`."""
        return await self._peers.get(address)

    async def close(self) -> None:
        await asyncio.gather(self._source.close(), self._sink.close())
        await self._peers.close()

    async def _invite(self, peer: Peer, cached: CachedPrefix, priority: int, origin: Origin) -> int:
        """Let the source fetch from this worker. Returns how many tokens that made us compute again."""
        request = pb.FetchRequest(
            address=cached.address, tokens=cached.tokens, salt=cached.salt, priority=priority
        )
        wire.add_origin(request, origin)
        seconds = self._settings.silence_seconds
        try:
            reply = await peer.stub.Fetch(request, timeout=seconds)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                return 0  # If the source is gone, the lease will find out.
            self._peers.drop(peer)
            raise HandoffFailed(Cause.SILENT, f"no answer from the source in {seconds:g} s") from None
        except grpc.aio.UsageError:
            return 0
        except asyncio.CancelledError:
            # gRPC raises this too when the channel is closed under a call.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return 0
        return int(reply.computed_tokens)

    async def _pull(
        self,
        peer: Peer,
        lacking: int,
        reserve: Callable[[], Awaitable[Reservation]],
        priority: int,
        origin: Origin,
    ) -> Committed:
        pages = {plane: len(indexes) for plane, indexes in self._engine.layout.manifest(lacking).items()}
        async with self._share_queue.enter(
            peer.terms.source, pages, priority, origin.tenant, lacking
        ) as leave:
            try:
                if not self._peers.is_current(peer):
                    raise HandoffFailed(Cause.UNREACHABLE, "the connection to the source was closed")
                reservation = await reserve()
            except NoRoom as error:
                leave()
                raise HandoffFailed(Cause.BUSY, str(error)) from None
            except BaseException:
                leave()
                raise
            started = time.monotonic()
            committed = await self._sink.pull(peer, reservation, priority, leave, origin)
            if not origin.is_probe:
                self._metrics.seconds.labels(peer.transport).observe(time.monotonic() - started)
                if is_fallback(self._settings, peer.transport):
                    self._metrics.fallbacks.inc()
            return committed
