"""Pages by a gRPC stream, for plain TCP."""

import asyncio
from collections.abc import Sequence

import grpc

from protos import handoff_pb2 as pb
from protos.handoff_pb2_grpc import HandoffStub
from transfer.pages.layout import Layout
from transfer.protocol import wire
from transfer.protocol.messages import Offer
from transfer.rpc.channels import describe
from transfer.transports.base import ReadFailed
from transfer.transports.shard import Shard

_STREAMS = 4
"""Bounds the bytes that one pair has in buffers."""


class GrpcTransport:
    def __init__(self, stub: HandoffStub, layout: Layout, shard: Shard, rank: int) -> None:
        self._stub = stub
        self._layout = layout
        self._shard = shard
        self._rank = rank
        self._streams = asyncio.Semaphore(_STREAMS)

    async def read(self, offer: Offer, pages: Sequence[int]) -> None:
        request = pb.ReadRequest(lease=wire.encode_lease(offer.lease), offer=offer.number, shard=self._rank)
        landed = 0
        try:
            async with self._streams:
                async for message in self._stub.Read(request):
                    data = message.data
                    count, rest = divmod(len(data), self._layout[offer.plane].page_bytes)
                    if rest or not 0 < count <= len(pages) - landed:
                        raise ReadFailed(
                            f"the source sent {len(data)} bytes, which are not the pages asked for"
                        )
                    await self._shard.scatter(offer.plane, pages[landed : landed + count], data)
                    landed += count
        except grpc.aio.AioRpcError as error:
            raise ReadFailed(describe(error)) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # Nobody cancels a read: this is how gRPC ends the calls of a channel that was closed.
            raise ReadFailed("the connection was closed") from None
        if landed < len(pages):
            raise ReadFailed(f"the source sent {landed} of {len(pages)} pages")

    async def close(self) -> None:
        """The streams end with the channel, which is the peer's."""
