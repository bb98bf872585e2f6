"""Which pages make up a block or a window, in which order they are stored, and under which keys.

Within a block the order is by plane, then shard, then position. Shards that are one memory are stored once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from transfer.pages.layout import Layout, PageTables, Plane
from transfer.pages.prefix import Prefix
from transfer.pages.seals import Digests
from transfer.protocol.handshake import hash_fields
from transfer.tiers.store import BlockShape

T = TypeVar("T")

ABSENT = -1
"""In the place of a page that a load does not need, because the pool has it."""


@dataclass(frozen=True)
class Piece:
    """The pool's pages for some consecutive blocks, or for a window, which is laid out as one block."""

    blocks: range
    pages: Mapping[str, Sequence[int]]
    """For each plane, equally many to a block."""

    @property
    def is_empty(self) -> bool:
        return all(max(pages) == ABSENT for pages in self.pages.values())

    @property
    def first_block(self) -> int:
        """The first that has a page."""
        firsts = (
            next((i for i, page in enumerate(pages) if page != ABSENT), len(pages))
            * len(self.blocks)
            // len(pages)
            for pages in self.pages.values()
        )
        return self.blocks.start + min(firsts)

    def present(self, plane: str) -> list[int]:
        return [page for page in self.pages[plane] if page != ABSENT]

    def split(self, blocks: int) -> Iterator["Piece"]:
        """Into pieces of up to so many blocks."""
        each = {plane: len(pages) // len(self.blocks) for plane, pages in self.pages.items()}
        for first in range(0, len(self.blocks), blocks):
            pages = {plane: self.pages[plane][first * n : (first + blocks) * n] for plane, n in each.items()}
            yield Piece(self.blocks[first : first + blocks], pages)


class Blocks:
    def __init__(self, layout: Layout, shards: int, fingerprint: str) -> None:
        """`fingerprint` is the worker's for pages."""
        self.layout, self.tokens = layout, layout.resume_tokens
        self._shards = shards
        self._growing = [plane for plane in layout.planes if not plane.slides]
        self._sliding = [plane for plane in layout.planes if plane.lookback]
        aliases = {plane.name: str(plane.aliases) for plane in layout.planes}
        self.shape = BlockShape(
            hash_fields({"": fingerprint, **aliases}),
            self.tokens,
            sum(self.tokens // plane.page_tokens * self._page_bytes(plane) for plane in self._growing),
            slides=bool(self._sliding),
        )

    def shards(self, plane: str) -> range:
        """Those whose pages are stored."""
        return range(0, self._shards, self.layout[plane].aliases)

    def last_point(self, length: int, known: int) -> int:
        """The last resume point within `length` that has a key, in a sequence of `known` tokens."""
        return self.layout.resume_point(max(0, min(length, known - self.layout.lookahead)))

    def keys(self, tokens: Sequence[int], salt: bytes, point: int) -> bytes:
        """Those of the blocks up to `point`. Each covers all tokens that its pages depend on."""
        prefix, ahead = Prefix(tokens, salt), self.layout.lookahead
        return b"".join([prefix.hash(end + ahead) for end in range(self.tokens, point + 1, self.tokens)])

    def run(self, tables: PageTables, blocks: range) -> Piece:
        pages = {}
        for plane in self._growing:
            each = self.tokens // plane.page_tokens
            pages[plane.name] = _pages(tables, plane, range(blocks.start * each, blocks.stop * each))
        return Piece(blocks, pages)

    def window(self, tables: PageTables, point: int) -> Piece:
        block = point // self.tokens
        pages = {plane.name: _pages(tables, plane, plane.span(point)) for plane in self._sliding}
        return Piece(range(block, block + 1), pages)

    def pack_digests(self, piece: Piece, digests: Mapping[str, Digests]) -> bytes:
        """`digests` has a row for every shard."""
        rows = [digests[plane][shard] for plane in piece.pages for shard in self.shards(plane)]
        return np.hstack([row.reshape(len(piece.blocks), -1) for row in rows]).astype("<u8").tobytes()

    def unpack_digests(self, piece: Piece, packed: bytes) -> dict[str, Digests]:
        """For each plane, a row for every shard, with the digests of the pages that are present."""
        table = np.frombuffer(packed, dtype="<u8").reshape(len(piece.blocks), -1)
        digests, start = {}, 0
        for plane, pages in piece.pages.items():
            shards, each = len(self.shards(plane)), len(pages) // len(piece.blocks)
            columns = table[:, start : (start := start + shards * each)].reshape(-1, shards, each)
            rows = columns.swapaxes(0, 1).reshape(shards, -1)[:, np.not_equal(pages, ABSENT)]
            digests[plane] = rows.repeat(self.layout[plane].aliases, axis=0)
        return digests

    def _page_bytes(self, plane: Plane) -> int:
        return plane.page_bytes * len(self.shards(plane.name))


def interleave(blocks: int, groups: Sequence[Sequence[Sequence[T]]]) -> list[T]:
    """The parts of pages in their stored order. A group has the pages of one plane in one shard."""
    sizes = [(group, len(group) // blocks) for group in groups]
    return [
        part
        for block in range(blocks)
        for group, each in sizes
        for page in group[block * each : (block + 1) * each]
        for part in page
    ]


def _pages(tables: PageTables, plane: Plane, indexes: range) -> list[int]:
    table = tables[plane.name]
    return [table.get(index, ABSENT) for index in indexes]
