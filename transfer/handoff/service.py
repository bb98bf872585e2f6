"""The source's gRPC service."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc

from protos import handoff_pb2 as pb
from protos.handoff_pb2_grpc import HandoffServicer
from transfer.handoff.metrics import COMMITTED
from transfer.handoff.source_driver import SourceDriver
from transfer.pages.layout import Layout
from transfer.pages.reservations import CachedPrefix
from transfer.protocol import wire
from transfer.protocol.handshake import Greeting, Mismatch, agree
from transfer.protocol.messages import Abort, Cause, LeaseId, ToSink
from transfer.protocol.settings import HandoffSettings
from transfer.rpc import tracing
from transfer.rpc.channels import Outbox
from transfer.transports.shard import Shard

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Fetch = Callable[[CachedPrefix, int, tracing.Origin], Awaitable[int]]
_DATA_BYTES = 1 << 20
_UNHEALTHY = "the source is unhealthy"


class HandoffService(HandoffServicer):
    def __init__(
        self,
        me: Greeting,
        driver: SourceDriver,
        layout: Layout,
        shards: Sequence[Shard],
        settings: HandoffSettings,
        working: Callable[[], bool],
        fetch: Fetch | None,
    ) -> None:
        """`working` tells whether the worker is healthy. If not, it takes no lease, and ends those it has."""
        self._me = me
        self._driver = driver
        self._layout = layout
        self._shards = shards
        self._settings = settings
        self._working = working
        self._fetch = fetch

    async def Hello(self, request: pb.Greeting, context: Context) -> pb.Greeting:
        try:
            agree(sink=wire.decode_greeting(request), source=self._me)
        except Mismatch as mismatch:
            log.warning("refused worker %r: %r", request.incarnation, str(mismatch))
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(mismatch))
        return wire.encode_greeting(self._me)

    async def Lease(self, request_iterator: AsyncIterator[pb.SinkMessage], context: Context) -> None:
        first: Any = grpc.aio.EOF
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.lease_seconds):
                first = await context.read()
        if first is grpc.aio.EOF or not first.HasField("open"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a lease starts with Open")
        request = wire.decode_open(first.open)
        name, length, began = first.open.request_id, len(request.tokens), time.monotonic()
        span, level = tracing.Span(), logging.DEBUG
        if first.open.tenant != tracing.PROBE_TENANT:
            span = tracing.begin("prefill", first.open.traceparent, request_id=name, tokens=length)
            level = logging.INFO
        outcome: str = Cause.CANCELLED
        outbox: Outbox[ToSink] = Outbox()
        listener = asyncio.create_task(self._listen(request.lease, context, outbox))
        try:
            if self._working():
                self._driver.open(request, outbox.put, first.open.tenant)
            else:
                outbox.put(Abort(request.lease, Cause.FAILED, _UNHEALTHY))
            while True:
                messages = await outbox.take(self._settings.heartbeat_seconds)
                if messages or self._working():
                    message = wire.encode_to_sink(messages)
                    if end := message.WhichOneof("end"):
                        outcome = COMMITTED if end == "confirm" else message.abort.cause
                    await context.write(message)
                    if end == "abort":
                        # Let the sink hang up. If it wrote to an ended stream, gRPC would hide the cause.
                        await asyncio.sleep(self._settings.silence_seconds)
                    if end:
                        return
                else:
                    self._driver.abort(request.lease, Cause.FAILED, _UNHEALTHY)
        finally:
            listener.cancel()
            self._driver.abort(request.lease, Cause.CANCELLED)
            seconds = time.monotonic() - began
            log.log(
                level,
                "%s prefill of %d tokens, lease %s: %s in %.3f s",
                name,
                length,
                request.lease,
                outcome,
                seconds,
            )
            span.end(outcome, failed=outcome not in (COMMITTED, Cause.CANCELLED))

    async def _listen(self, lease: LeaseId, context: Context, outbox: Outbox[ToSink]) -> None:
        seconds = self._settings.lease_seconds
        expiry = asyncio.timeout(seconds)
        try:
            async with expiry:
                while (received := await context.read()) is not grpc.aio.EOF:
                    expiry.reschedule(asyncio.get_running_loop().time() + seconds)
                    if message := wire.decode_to_source(lease, received):
                        self._driver.receive(message)
                        break
        except TimeoutError:
            self._driver.abort(lease, Cause.LAPSED, f"the sink was silent for {seconds:g} s")
        finally:
            # Whatever ended the lease is in the outbox ahead of this, unless the sink did.
            outbox.put(Abort(lease, Cause.CANCELLED))

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> pb.FetchReply:
        cached = CachedPrefix(request.address, request.tokens[:], request.salt)
        origin = tracing.Origin(request.request_id, request.traceparent, request.tenant)
        if self._fetch and self._working():
            # Give up well before the caller takes this worker for hung.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.silence_seconds / 2):
                    return pb.FetchReply(computed_tokens=await self._fetch(cached, request.priority, origin))
        return pb.FetchReply()

    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        offer = self._driver.source.offered(wire.decode_lease(request.lease), request.offer)
        if offer is None or request.shard >= len(self._shards):
            await context.abort(grpc.StatusCode.NOT_FOUND, "the lease holds no such offer")
        step = max(1, _DATA_BYTES // self._layout[offer.plane].page_bytes)
        for start in range(0, len(offer.pages), step):
            data = await self._shards[request.shard].gather(offer.plane, offer.pages[start : start + step])
            # Once unpinned, the pages may hold another user's state.
            if self._driver.source.offered(offer.lease, offer.number) is None:
                await context.abort(grpc.StatusCode.NOT_FOUND, "the lease has ended")
            await context.write(pb.PageData(data=data))
