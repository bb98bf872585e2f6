"""A NIXL agent over one page store, owned by one thread.

It uses NIXL's native bindings, because the public wrapper makes the progress thread spin while idle.
"""

import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from nixl import _bindings as nixl

from transfer.pages.digester import use_device
from transfer.pages.store import PageStore
from transfer.protocol.handshake import NixlEndpoint, Segment
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.host import place
from transfer.transports.base import ReadFailed
from transfer.transports.descriptors import join_segments
from transfer.transports.ucx_paths import PathRecorder
from transfer.transports.ucx_settings import set_up_ucx

log = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_MICROSECONDS = 1_000_000
"""The progress thread's sleep. Traffic wakes it early."""
CLOSE_SECONDS = 5
_POLL_SECONDS = 50e-6, 5e-3
"""Reads in flight are polled, ever less often while none ends."""


@dataclass
class _Side:
    """One agent's pages as prepared descriptor lists: for each plane, its handle and its segments."""

    planes: dict[str, tuple[int, list[Segment]]]

    def rows(self, plane: str, pages: Sequence[int]) -> tuple[int, np.ndarray]:
        handle, segments = self.planes[plane]
        if max(pages) >= segments[0].rows:
            raise ReadFailed(f"plane {plane} has no page {max(pages)}")
        numbers = np.array(pages, dtype=np.int32)
        if len(segments) == 1:
            return handle, numbers
        starts = np.arange(len(segments), dtype=np.int32) * segments[0].rows
        return handle, (starts[:, None] + numbers).ravel()


@dataclass
class _Link:
    """The two ends of reads from one peer, cut into the same runs of bytes."""

    ours: _Side
    theirs: _Side
    users: int = 0
    """Connections and reads in flight."""
    torn_down: bool = False
    path: str = ""


@dataclass
class _Read:
    peer: str
    handle: int
    result: Future[None]


class NixlAgent:
    """Every method returns at once. `name` must never have been used: NIXL mistakes a reused one."""

    def __init__(self, name: str, store: PageStore, settings: HandoffSettings) -> None:
        device = store.device.index if store.device.type == "cuda" else None
        rdma = set_up_ucx(settings, device is not None, os.environ)
        self._paths = PathRecorder()
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _IDLE_MICROSECONDS
        self._agent = nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {"engine_config": self._paths.ucx_config})
        # Planes may be views on one storage, which is registered once. It must outlive the agent.
        storages = [view.untyped_storage() for views in store.segments.values() for view in views]
        self._storages = {storage.data_ptr(): storage for storage in storages}
        regions = [
            (address, storage.nbytes(), device or 0, "") for address, storage in self._storages.items()
        ]
        self._agent.registerMem(nixl.nixlRegDList(_memory(device), regions))
        segments = [
            Segment(plane, view.data_ptr(), view.shape[1], max(view.stride(0), view.shape[1]), view.shape[0])
            for plane, views in store.segments.items()
            for view in views
        ]
        self.endpoint = NixlEndpoint(self._agent.getLocalMD(), place(), rdma, device, segments)
        # The first read from each peer lands here. It is registered last, so that peers get no key to it.
        self._scratch = torch.empty(1, dtype=torch.uint8, device=store.device)
        scratch = self._scratch.data_ptr(), 1, device or 0
        self._agent.registerMem(nixl.nixlRegDList(_memory(device), [(*scratch, "")]))
        self._scratch_list = nixl.nixlXferDList(_memory(device), [scratch])
        self._allocations = {
            plane: [view.untyped_storage().data_ptr() for view in views]
            for plane, views in store.segments.items()
        }
        self._peers: dict[str, _Link] = {}
        self._reads: list[_Read] = []
        self._inbox: queue.SimpleQueue[tuple[Callable[[Future[Any]], None], Future[Any]] | None]
        self._inbox = queue.SimpleQueue()
        self._device = store.device
        self._thread = threading.Thread(target=self._run, name="baton-nixl", daemon=True)
        self._thread.start()

    def connect(self, peer: str, endpoint: NixlEndpoint) -> Future[str]:
        """Gives the path by which UCX reads from the peer."""
        return self._submit(partial(self._connect, peer, endpoint))

    def read(self, peer: str, plane: str, theirs: Sequence[int], ours: Sequence[int]) -> Future[None]:
        return self._submit(partial(self._read, peer, plane, theirs, ours))

    def disconnect(self, peer: str) -> Future[None]:
        return self._submit(partial(self._disconnect, peer))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(timeout=CLOSE_SECONDS)

    def _submit(self, job: Callable[[Future[T]], None]) -> Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self._inbox.put((job, result))
        return result

    def _run(self) -> None:
        use_device(self._device)
        shortest, longest = _POLL_SECONDS
        pause = shortest
        while True:
            try:
                if (item := self._inbox.get(timeout=pause if self._reads else None)) is None:
                    return
                job, result = item
                job(result)
            except queue.Empty:
                pass
            except Exception as error:
                result.set_exception(ReadFailed(f"NIXL: {error}"))
            pending = [read for read in self._reads if self._goes_on(read, self._agent.getXferStatus)]
            pause = min(longest, pause * 1.2) if pending and len(pending) == len(self._reads) else shortest
            self._reads = pending

    def _prepare_link(self, link: _Link, peer: str, endpoint: NixlEndpoint) -> None:
        # A gap that is narrower than every segment holds none of them.
        max_gap = min(segment.width for segment in self.endpoint.segments) - 1
        for plane, allocations in self._allocations.items():
            here, there = ([s for s in end.segments if s.plane == plane] for end in (self.endpoint, endpoint))
            here, there = join_segments(here, there, allocations, max_gap)
            link.theirs.planes[plane] = self._prepare(peer, endpoint.device, there), there
            link.ours.planes[plane] = self._prepare(nixl.NIXL_INIT_AGENT, self.endpoint.device, here), here

    def _prepare(self, agent: str, device: int | None, segments: Sequence[Segment]) -> int:
        rows = [(s.address, s.width, device or 0, s.stride, s.rows) for s in segments]
        return int(self._agent.prepXferDlist(agent, _memory(device), np.array(rows, dtype=np.uint64)))

    def _connect(self, peer: str, endpoint: NixlEndpoint, result: Future[str]) -> None:
        if link := self._peers.get(peer):
            if link.torn_down:
                raise ReadFailed("the last connection to this peer is still being torn down")
            link.users += 1
            result.set_result(link.path)
            return
        link = self._peers[peer] = _Link(_Side({}), _Side({}), users=1)
        try:
            self._agent.loadRemoteMD(endpoint.metadata)
            self._prepare_link(link, peer, endpoint)
            tried = self._try_path(link, peer, endpoint)
        except Exception:
            # For as long as NIXL knows a peer, it may keep that peer's GPU memory allocated.
            self._let_go(peer)
            raise

        def finish(tried: Future[None]) -> None:
            if failure := tried.exception():
                self._let_go(peer)
                result.set_exception(failure)
            else:
                result.set_result(link.path)

        tried.add_done_callback(finish)

    def _try_path(self, link: _Link, peer: str, endpoint: NixlEndpoint) -> Future[None]:
        """Read one byte, which makes UCX choose its path for reads of every size."""
        byte = endpoint.segments[0].address, 1, endpoint.device or 0
        theirs = nixl.nixlXferDList(_memory(endpoint.device), [byte])
        handle = self._agent.createXferReq(nixl.NIXL_READ, self._scratch_list, theirs, peer)
        tried: Future[None] = Future()
        with self._paths.recording():
            self._post(_Read(peer, handle, tried))
        link.path = self._paths.path(peer, kind=(endpoint.place == self.endpoint.place, endpoint.rdma))
        return tried

    def _disconnect(self, peer: str, result: Future[None]) -> None:
        self._let_go(peer)
        result.set_result(None)

    def _let_go(self, peer: str) -> None:
        link = self._peers[peer]
        link.users -= 1
        if not link.users:
            del self._peers[peer]
            for handle, _ in (*link.ours.planes.values(), *link.theirs.planes.values()):
                self._agent.releasedDlistH(handle)
            with suppress(nixl.nixlNotFoundError):
                self._agent.invalidateRemoteMD(peer)

    def _read(
        self, peer: str, plane: str, theirs: Sequence[int], ours: Sequence[int], result: Future[None]
    ) -> None:
        if (link := self._peers.get(peer)) is None or link.torn_down:
            raise ReadFailed("the connection is closed")
        handle = self._agent.makeXferReq(
            nixl.NIXL_READ, *link.ours.rows(plane, ours), *link.theirs.rows(plane, theirs)
        )
        self._post(_Read(peer, handle, result))

    def _post(self, read: _Read) -> None:
        self._peers[read.peer].users += 1
        if self._goes_on(read, self._agent.postXferReq):
            self._reads.append(read)

    def _goes_on(self, read: _Read, call: Callable[[int], object]) -> bool:
        """Post or poll a read, and report its end. It has ended when it is done or its connection is gone."""
        link = self._peers[read.peer]
        failure = None
        try:
            if call(read.handle) == nixl.NIXL_IN_PROG:
                return True
        except Exception as error:
            link.torn_down |= isinstance(error, nixl.nixlRemoteDisconnectError)
            if not link.torn_down:
                log.error("a NIXL read failed (%s) but may still write: its pages stay in quarantine", error)
                return False
            failure = ReadFailed(f"NIXL lost the connection: {error}")
        # The read is over whatever becomes of its bookkeeping.
        with suppress(Exception):
            self._agent.releaseXferReq(read.handle)
        self._let_go(read.peer)
        if failure:
            read.result.set_exception(failure)
        else:
            read.result.set_result(None)
        return False


def _memory(device: int | None) -> object:
    return nixl.DRAM_SEG if device is None else nixl.VRAM_SEG
