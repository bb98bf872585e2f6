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
from transfer.transports.ucx_paths import is_tcp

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
    reason: str = ""
    """Why that transport was chosen, and which way it goes."""
    paths: Sequence[str] = ()
    """How UCX carries each shard's NIXL reads."""
    clock: ReadClock = field(default_factory=ReadClock)
    read_bytes: int = 0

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
    direct: list[NixlTransport] = []
    try:
        source = wire.decode_greeting(
            await stub.Hello(wire.encode_greeting(me), timeout=settings.silence_seconds)
        )
        terms = agree(sink=me, source=source)
        name, reason = choose_transport(settings.transport, sink=me, source=source)
        if name == "nixl":
            for shard, theirs in zip(shards, source.shards, strict=True):
                direct.append(await NixlTransport.connect(shard, theirs, settings.silence_seconds))
    except (grpc.aio.AioRpcError, Mismatch, ReadFailed) as error:
        await asyncio.gather(channel.close(), *(transport.close() for transport in direct))
        raise _failure(error) from None
    paths = [transport.path for transport in direct]
    if settings.transport == "auto" and (tcp := next(filter(is_tcp, paths), None)):
        # On one host too, a reader that dies during a read over TCP can abort the source's process.
        await asyncio.gather(*(transport.close() for transport in direct))
        name, reason, paths = "grpc", f"{reason}, but UCX has only {tcp}", []
    elif direct:
        reason = f"{reason}: {_describe_paths(paths)}"
    transports: Sequence[Transport] = direct
    if name == "grpc":
        transports = [GrpcTransport(stub, layout, shard, rank) for rank, shard in enumerate(shards)]
    log.log(
        logging.WARNING if is_fallback(settings, name) or any(map(is_tcp, paths)) else logging.INFO,
        "worker %s pulls from %s at %s over %s (%s), protocol version %d",
        *(me.incarnation, source.incarnation, address, name, reason, terms.version),
    )
    return Peer(address, terms, channel, stub, name, transports, reason, paths)


def _describe_paths(paths: Sequence[str]) -> str:
    return "; ".join(dict.fromkeys(path or "UCX does not name its path" for path in paths))


def is_fallback(settings: HandoffSettings, transport: str) -> bool:
    """Whether pages go over TCP although nobody asked for that."""
    return transport == "grpc" and settings.transport == "auto"


def _failure(error: Exception) -> HandoffFailed:
    if not isinstance(error, grpc.aio.AioRpcError):
        return HandoffFailed(Cause.MISMATCH if isinstance(error, Mismatch) else Cause.UNREACHABLE, str(error))
    if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
        return HandoffFailed(Cause.MISMATCH, str(error.details()))
    return HandoffFailed(Cause.UNREACHABLE, describe(error))
