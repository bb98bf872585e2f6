"""Copies pieces between a worker's pool and one tier, off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

import numpy as np

from transfer.pages.seals import Digests, take_digests
from transfer.pages.staging import Staged, Staging
from transfer.pages.store import PageStore
from transfer.tiers.blocks import ABSENT, Blocks, Piece, interleave
from transfer.tiers.store import Bytes, Run, TierStore
from transfer.transports.shard import Shard

T = TypeVar("T")

_PIECE_BYTES = 2**23
"""Small enough to be in the CPU's cache still when it is digested."""


class Gone(Exception):
    """The store no longer has a run, or could not read it."""


class Damaged(Exception):
    """Pages that were read do not match the digests of their first seal."""


class Mover:
    """Pages in this process's memory are copied in place. Any others pass through staging memory."""

    def __init__(self, store: TierStore, blocks: Blocks, shards: Sequence[Shard], lanes: int) -> None:
        """So many pieces are in flight at once."""
        self.store = store
        self.piece_blocks = max(1, _PIECE_BYTES // max(1, blocks.shape.nbytes))
        self._blocks, self._layout = blocks, blocks.layout
        self._shards = shards
        self._host_store = shards[0].host_store if len(shards) == 1 else None
        # One more, so that a lookup waits for no copy.
        self._threads = ThreadPoolExecutor(lanes + 1, f"baton-{store.name}-tier")
        self._free_lanes = asyncio.Semaphore(lanes)
        self._stagings: list[Staging] = []
        self._scratch = {plane.name: np.empty(plane.page_bytes, np.uint8) for plane in self._layout.planes}

    def call(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads.submit(work))

    async def load(self, run: Run, piece: Piece) -> Mapping[str, Digests]:
        """Fill and verify a piece's pages, and return their digests. Raises `Gone` or `Damaged`.

        It ends only when no more bytes can land, so never cancel it.
        """
        if store := self._host_store:
            async with self._free_lanes:
                return await self.call(lambda: self._load_in_place(store, run, piece))
        async with self._staged(piece) as parts:
            sealed = await self.call(lambda: self._read(run, piece, self._staged_views(piece, parts)))
            await _all(
                self._shards[shard].copy_in(plane, piece.present(plane), part)
                for (plane, shard), part in parts.items()
                if part.stop > part.start
            )
        for plane in piece.pages:
            if pages := piece.present(plane):
                taken = await take_digests(self._shards, plane, pages, self._layout[plane].aliases)
                _verify(sealed[plane], taken)
        return sealed

    async def copy(self, piece: Piece) -> Bytes:
        """The bytes of a piece, as a store keeps them. The pages may change meanwhile."""
        if store := self._host_store:
            return await self.call(lambda: np.concatenate(self._own_views(store, piece)))
        async with self._staged(piece) as parts:
            await _all(
                self._shards[shard].copy_out(plane, piece.pages[plane], part)
                for (plane, shard), part in parts.items()
            )
            return await self.call(lambda: np.concatenate(self._staged_views(piece, parts)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        while self._stagings:
            self._stagings.pop().close()

    def _load_in_place(self, store: PageStore, run: Run, piece: Piece) -> dict[str, Digests]:
        sealed = self._read(run, piece, self._own_views(store, piece))
        for plane in piece.pages:
            _verify(sealed[plane], store.digests(plane, piece.present(plane))[None])
        return sealed

    def _read(self, run: Run, piece: Piece, views: Sequence[Bytes]) -> dict[str, Digests]:
        if (packed := self.store.read(run, piece.blocks, views)) is None:
            raise Gone
        return self._blocks.unpack_digests(piece, packed)

    def _own_views(self, store: PageStore, piece: Piece) -> list[Bytes]:
        groups = [
            self._padded(piece, plane, store.memory(plane, piece.present(plane))) for plane in piece.pages
        ]
        return interleave(len(piece.blocks), groups)

    def _staged_views(self, piece: Piece, parts: Mapping[tuple[str, int], Staged]) -> list[Bytes]:
        groups = [
            self._padded(
                piece, plane, ([row] for row in part.array().reshape(-1, self._layout[plane].page_bytes))
            )
            for (plane, _), part in parts.items()
        ]
        return interleave(len(piece.blocks), groups)

    def _padded(self, piece: Piece, plane: str, present: Iterable[list[Bytes]]) -> list[list[Bytes]]:
        """What is read for a page that the pool has is thrown away, since others may be using that page."""
        views, scratch = iter(present), [self._scratch[plane]]
        return [scratch if page == ABSENT else next(views) for page in piece.pages[plane]]

    @asynccontextmanager
    async def _staged(self, piece: Piece) -> AsyncIterator[dict[tuple[str, int], Staged]]:
        """A place for the pages of each plane in each shard."""
        places, end = {}, 0
        for plane in piece.pages:
            nbytes = len(piece.present(plane)) * self._layout[plane].page_bytes
            for shard in self._blocks.shards(plane):
                places[plane, shard] = end, (end := end + nbytes)
        async with self._free_lanes:
            while self._stagings and self._stagings[-1].nbytes < end:
                self._stagings.pop().close()
            staging = self._stagings.pop() if self._stagings else Staging(max(_PIECE_BYTES, end))
            try:
                yield {key: staging.part(*place) for key, place in places.items()}
            finally:
                self._stagings.append(staging)


def _verify(sealed: Digests, taken: Digests) -> None:
    if not np.array_equal(sealed, taken):
        raise Damaged


async def _all(copies: Iterable[Awaitable[None]]) -> None:
    """One shard's failure does not end its siblings' copies, so wait for all."""
    for error in await asyncio.gather(*copies, return_exceptions=True):
        if error:
            raise error
