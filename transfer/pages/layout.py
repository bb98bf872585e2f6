"""What a model's per-sequence state is made of, and which pages of it a sequence needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

PageTable = dict[int, int]
"""For one plane: a page's index within the sequence -> its number in the pool."""

PageTables = Mapping[str, PageTable]
"""A page table for each plane, by name."""


class Role(StrEnum):
    KV = "kv"
    INDEX_K = "index_k"
    WINDOW = "window"
    COMPRESSOR = "compressor"
    OTHER = "other"


@dataclass(frozen=True)
class Plane:
    """A pool of opaque pages. Page `i` of a sequence holds the state of its `i`-th `page_tokens` tokens.

    Every plane is written in token order and never rewritten, so a full page depends only on the tokens up
    to its end. A *sliding* plane (a window, a compressor's tail) needs only its most recent pages.
    """

    name: str
    role: Role
    page_tokens: int
    page_bytes: int
    """One page, all of the plane's layers together."""
    format: str
    """How to read the bytes (dtype, layers, shape). Peers compare it and never parse it."""
    ratio: int = 1
    """Tokens to a group. A plane that does not slide has one entry for each whole group."""
    lookback: int | None = None
    """Set on a sliding plane: it needs the unfinished group and this many tokens before it."""
    aliases: int = field(default=1, kw_only=True)
    """On this worker, so many shards in a row are the same memory. A sink reads and checks only the first."""

    @property
    def slides(self) -> bool:
        return self.lookback is not None

    def span(self, length: int) -> range:
        """The pages needed to continue a sequence whose first `length` tokens are computed."""
        grouped = length - length % self.ratio
        start, end = (0, grouped) if self.lookback is None else (max(0, grouped - self.lookback), length)
        if start == end:
            return range(0)
        return range(start // self.page_tokens, -(-end // self.page_tokens))

    def page_end(self, index: int, length: int) -> int:
        """How many of a sequence's `length` tokens lie in page `index` or before it."""
        return min(length, (index + 1) * self.page_tokens)


@dataclass(frozen=True)
class Layout:
    """All of a model's state. Engines allocate from it and handoffs iterate over it, so none is left out."""

    planes: tuple[Plane, ...]
    resumable: bool = True
    """Whether a sequence keeps the sliding pages that a prefix hit at its last resume point would need."""
    lookahead: bool = False
    """Whether a token's state also depends on the token after it, as that of some drafters does."""

    def __post_init__(self) -> None:
        if len(self._by_name) != len(self.planes):
            raise ValueError(f"plane names must differ: {[plane.name for plane in self.planes]}")

    def __getitem__(self, name: str) -> Plane:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, Plane]:
        return {plane.name: plane for plane in self.planes}

    @cached_property
    def resume_tokens(self) -> int:
        """A prefix hit ends at a multiple of this: a *resume point*, where every plane's pages are full."""
        return math.lcm(*(n for plane in self.planes for n in (plane.page_tokens, plane.ratio)))

    @cached_property
    def slides(self) -> bool:
        return any(plane.slides for plane in self.planes)

    def resume_point(self, length: int) -> int:
        return length - length % self.resume_tokens

    def manifest(self, length: int) -> dict[str, Sequence[int]]:
        """For each plane, the indexes of the pages that a sequence of `length` computed tokens holds."""
        return {plane.name: self._held(plane, length) for plane in self.planes}

    def _held(self, plane: Plane, length: int) -> Sequence[int]:
        if plane.slides and self.resumable:
            return sorted({*plane.span(self.resume_point(length)), *plane.span(length)})
        return plane.span(length)

    def fingerprint(self) -> dict[str, str]:
        """The layout as named fields, so that a mismatch between peers can be named."""
        fields = {"planes": ",".join(self._by_name), "resumable": str(self.resumable)}
        if self.lookahead:
            fields["lookahead"] = "True"
        for plane in self.planes:
            fields |= {f"{plane.name}.{key}": str(value) for key, value in vars(plane).items()}
            del fields[f"{plane.name}.aliases"]
        return fields
