"""The part of a handoff that must run where the pages are: one tensor-parallel rank's memory."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Protocol

from transfer.pages.digester import LocalDigester
from transfer.pages.seals import Digester
from transfer.pages.staging import Staged
from transfer.pages.store import PageStore
from transfer.protocol.handshake import ShardInfo
from transfer.protocol.settings import HandoffSettings

if TYPE_CHECKING:
    from transfer.transports.nixl_agent import NixlAgent

log = logging.getLogger(__name__)


class Shard(Digester, Protocol):
    """Called on the worker's event loop. An engine whose ranks are other processes forwards each call."""

    @property
    def info(self) -> ShardInfo: ...

    @property
    def host_store(self) -> PageStore | None:
        """Its pages, if they are in this process and not on a GPU."""

    def copy_out(self, plane: str, pages: Sequence[int], into: Staged) -> Awaitable[None]: ...

    def copy_in(self, plane: str, pages: Sequence[int], data: Staged) -> Awaitable[None]: ...

    def gather(self, plane: str, pages: Sequence[int]) -> Awaitable[bytes]: ...

    def scatter(self, plane: str, pages: Sequence[int], data: bytes) -> Awaitable[None]: ...

    def connect(self, peer: ShardInfo) -> Awaitable[str]:
        """Prepare NIXL reads from a peer's shard. Gives the path that they take, if UCX tells."""

    def read(self, peer: str, plane: str, theirs: Sequence[int], ours: Sequence[int]) -> Awaitable[None]:
        """A NIXL READ. Ends, or raises `ReadFailed`, only when no more bytes can land; that may be never."""

    def disconnect(self, peer: str) -> Awaitable[None]:
        """Undo one `connect`. Reads in flight go on."""

    def close(self) -> None: ...


class LocalShard(LocalDigester):
    """A page store in this process. Blocking work runs on threads, so that digests overlap reads."""

    def __init__(self, store: PageStore, settings: HandoffSettings) -> None:
        super().__init__(store)
        id = uuid.uuid4().hex
        self._agent = None if settings.transport == "grpc" else _start_agent(id, store, settings)
        self.info = ShardInfo(id, store.digest_name, self._agent.endpoint if self._agent else None)
        self.host_store = store if store.device.type == "cpu" else None

    def copy_out(self, plane: str, pages: Sequence[int], into: Staged) -> Awaitable[None]:
        return asyncio.wrap_future(self._work.submit(self._store.copy_out, plane, pages, into.array()))

    def copy_in(self, plane: str, pages: Sequence[int], data: Staged) -> Awaitable[None]:
        return asyncio.wrap_future(self._work.submit(self._store.copy_in, plane, pages, data.array()))

    def gather(self, plane: str, pages: Sequence[int]) -> Awaitable[bytes]:
        return asyncio.wrap_future(self._work.submit(self._store.gather, plane, pages))

    def scatter(self, plane: str, pages: Sequence[int], data: bytes) -> Awaitable[None]:
        return asyncio.wrap_future(self._work.submit(self._store.scatter, plane, pages, data))

    def connect(self, peer: ShardInfo) -> Awaitable[str]:
        assert self._agent and peer.nixl
        return asyncio.wrap_future(self._agent.connect(peer.id, peer.nixl))

    def read(self, peer: str, plane: str, theirs: Sequence[int], ours: Sequence[int]) -> Awaitable[None]:
        assert self._agent
        return asyncio.wrap_future(self._agent.read(peer, plane, theirs, ours))

    def disconnect(self, peer: str) -> Awaitable[None]:
        assert self._agent
        return asyncio.wrap_future(self._agent.disconnect(peer))

    def close(self) -> None:
        if self._agent:
            self._agent.close()
        super().close()


def _start_agent(name: str, store: PageStore, settings: HandoffSettings) -> "NixlAgent | None":
    try:
        from transfer.transports.nixl_agent import NixlAgent

        return NixlAgent(name, store, settings)
    except Exception as error:
        if settings.transport == "nixl":
            raise RuntimeError(f"the transport is set to nixl, but NIXL did not start: {error}") from error
        log.warning("NIXL did not start (%s), so this worker's pages travel over gRPC", error)
        return None
