"""Pages by NIXL READ: RDMA, NVLink, or a copy between processes on one host."""

from collections.abc import Sequence

from transfer.protocol.handshake import ShardInfo
from transfer.protocol.messages import Offer
from transfer.transports.shard import Shard


class NixlTransport:
    def __init__(self, shard: Shard, peer: str) -> None:
        self._shard = shard
        self._peer = peer

    @classmethod
    async def connect(cls, shard: Shard, peer: ShardInfo) -> "NixlTransport":
        await shard.connect(peer)
        return cls(shard, peer.id)

    async def read(self, offer: Offer, pages: Sequence[int]) -> None:
        await self._shard.read(self._peer, offer.plane, offer.pages, pages)

    async def close(self) -> None:
        await self._shard.disconnect(self._peer)
