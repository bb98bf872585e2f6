"""Pages by NIXL READ: RDMA, NVLink, or a copy between processes on one host."""

import asyncio
from collections.abc import Sequence

from transfer.protocol.handshake import ShardInfo
from transfer.protocol.messages import Offer
from transfer.transports.base import ReadFailed
from transfer.transports.shard import Shard


class NixlTransport:
    def __init__(self, shard: Shard, peer: str, path: str) -> None:
        self.path = path
        self._shard = shard
        self._peer = peer

    @classmethod
    async def connect(cls, shard: Shard, peer: ShardInfo, seconds: float) -> "NixlTransport":
        """Raises `ReadFailed`, also when it takes longer than `seconds`."""
        connecting = asyncio.ensure_future(shard.connect(peer))
        if not (await asyncio.wait([connecting], timeout=seconds))[0]:
            # It cannot be cancelled, so it is undone if it ever succeeds.
            connecting.add_done_callback(
                lambda c: c.cancelled() or c.exception() or shard.disconnect(peer.id)
            )
            raise ReadFailed(f"NIXL did not connect in {seconds:g} s")
        return cls(shard, peer.id, connecting.result())

    async def read(self, offer: Offer, pages: Sequence[int]) -> None:
        await self._shard.read(self._peer, offer.plane, offer.pages, pages)

    async def close(self) -> None:
        await self._shard.disconnect(self._peer)
