"""The sources that a sink is connected to."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc

from transfer.peer import Peer
from transfer.tasks import Tasks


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
            task = self._connecting[address] = asyncio.create_task(self._connect(address))
            task.add_done_callback(lambda _: self._settle(address))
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

    def _settle(self, address: str) -> None:
        task = self._connecting.pop(address)
        if not task.cancelled() and task.exception() is None:
            peer = self._connected[address] = task.result()
            self._tasks.spawn(self._drop_when_lost(peer))

    async def _drop_when_lost(self, peer: Peer) -> None:
        """Without this, every source that has left the cluster would keep a channel and a NIXL endpoint."""
        with suppress(grpc.aio.UsageError):
            await peer.channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        self.drop(peer)
