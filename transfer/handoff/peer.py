"""A sink's connection to one source."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from protos.handoff_pb2_grpc import HandoffStub
from transfer.handoff.metrics import ReadClock
from transfer.pages.layout import Layout
from transfer.protocol import wire
from transfer.protocol.handshake import Greeting, Mismatch, agree, choose_transport
from transfer.protocol.messages import Cause, Terms
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.channels import Network, describe, dial
from transfer.transports.base import ReadFailed, Transport
from transfer.transports.grpc_stream import GrpcTransport
from transfer.transports.nixl_read import NixlTransport
from transfer.transports.shard import Shard

log = logging.getLogger(__name__)


class HandoffFailed(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(f"{cause}: {detail}")
        self.cause = cause


@dataclass(eq=False)
class Peer:
    address: str
    terms: Terms
    channel: grpc.aio.Channel
    stub: HandoffStub
    transport: str
    transports: Sequence[Transport]
    """One for each shard."""
    clock: ReadClock = field(default_factory=ReadClock)

    async def close(self) -> None:
        await self.channel.close()
        await asyncio.gather(*(transport.close() for transport in self.transports))


async def connect(
    address: str,
    me: Greeting,
    layout: Layout,
    shards: Sequence[Shard],
    settings: HandoffSettings,
    network: Network,
) -> Peer:
    """Shake hands and set up the transport. Raises `HandoffFailed`."""
    channel, stub = dial(HandoffStub, address, settings.credentials, network)
    transports: list[Transport] = []
    try:
        source = wire.decode_greeting(
            await stub.Hello(wire.encode_greeting(me), timeout=settings.silence_seconds)
        )
        terms = agree(sink=me, source=source)
        name, reason = choose_transport(settings.transport, sink=me, source=source)
        for rank, shard in enumerate(shards):
            if name == "nixl":
                transports.append(
                    await NixlTransport.connect(shard, source.shards[rank], settings.silence_seconds)
                )
            else:
                transports.append(GrpcTransport(stub, layout, shard, rank))
    except (grpc.aio.AioRpcError, Mismatch, ReadFailed) as error:
        await asyncio.gather(channel.close(), *(transport.close() for transport in transports))
        raise _failure(error) from None
    log.log(
        logging.WARNING if is_fallback(settings, name) else logging.INFO,
        "worker %s pulls from %s at %s over %s (%s), protocol version %d",
        *(me.incarnation, source.incarnation, address, name, reason, terms.version),
    )
    return Peer(address, terms, channel, stub, name, transports)


def is_fallback(settings: HandoffSettings, transport: str) -> bool:
    """Whether pages go over TCP although nobody asked for that."""
    return transport == "grpc" and settings.transport == "auto"


def _failure(error: Exception) -> HandoffFailed:
    if not isinstance(error, grpc.aio.AioRpcError):
        return HandoffFailed(Cause.MISMATCH if isinstance(error, Mismatch) else Cause.UNREACHABLE, str(error))
    if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
        return HandoffFailed(Cause.MISMATCH, str(error.details()))
    return HandoffFailed(Cause.UNREACHABLE, describe(error))
