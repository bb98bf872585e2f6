"""The sources that a sink is connected to."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc

from transfer.handoff.peer import Peer
from transfer.rpc.tasks import Tasks


class Peers:
    """One connection for each address, made on first use. Handoffs that come meanwhile share the attempt."""

    def __init__(self, connect: Callable[[str], Coroutine[Any, Any, Peer]]) -> None:
        self._connect = connect
        self._connecting: dict[str, asyncio.Task[Peer]] = {}
        self._connected: dict[str, Peer] = {}
        self._tasks = Tasks()

    async def get(self, address: str) -> Peer:
        if peer := self._connected.get(address):
            return peer
        if address not in self._connecting:
            task = self._connecting[address] = asyncio.create_task(self._attempt(address))
            # All who wait for it may have been cancelled by the time that it fails.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting[address])

    def is_current(self, peer: Peer) -> bool:
        return self._connected.get(peer.address) is peer

    def drop(self, peer: Peer) -> None:
        """Close a connection, which ends its leases. The next handoff shakes hands anew."""
        if self.is_current(peer):
            del self._connected[peer.address]
            self._tasks.spawn(peer.close())

    async def close(self) -> None:
        for task in self._connecting.values():
            task.cancel()
        await self._tasks.cancel()
        peers, self._connected = self._connected, {}
        await asyncio.gather(*(peer.close() for peer in peers.values()))

    async def _attempt(self, address: str) -> Peer:
        try:
            peer = self._connected[address] = await self._connect(address)
        finally:
            del self._connecting[address]
        self._tasks.spawn(self._drop_when_lost(peer))
        return peer

    async def _drop_when_lost(self, peer: Peer) -> None:
        """Without this, every source that has left the cluster would keep a channel and a NIXL endpoint."""
        with suppress(grpc.aio.UsageError):
            await peer.channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        self.drop(peer)
