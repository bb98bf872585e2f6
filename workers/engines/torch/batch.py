"""One step's input to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Chunk(NamedTuple):
    """The new tokens of one sequence: rows `row` to `row + length`, at positions from `start` on."""

    row: int
    start: int
    length: int


@dataclass(frozen=True)
class Table:
    """The page tables of a batch in one plane."""

    pages: torch.Tensor
    """int64, flat. Sequence `s` has its page of index `i` at `offsets[s] + i`."""
    offsets: torch.Tensor
    """int64 `[sequences]`, as are the next two."""
    first: torch.Tensor
    """The lowest index of each sequence. Above 0 only in a sliding plane."""
    stop: torch.Tensor
    """One past the highest."""

    def lookup(self, sequences: torch.Tensor, indexes: torch.Tensor) -> torch.Tensor:
        """The pages at these indexes. An index outside the table gives some page, for the caller to mask."""
        inside = indexes.minimum(self.stop[sequences] - 1).maximum(self.first[sequences])
        return self.pages[self.offsets[sequences] + inside]


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, end to end.

    In each plane, a chunk's table covers `Plane.span(start)` and the pages of all its new tokens (of all
    groups that they complete, if the plane does not slide). The slots after those are zero, or hold the
    state of drafts that were rejected.
    """

    tokens: torch.Tensor
    """int64 `[rows]`, as are the next two."""
    positions: torch.Tensor
    sequences: torch.Tensor
    """The number of each row's chunk."""
    chunks: Sequence[Chunk]
    tables: Mapping[str, Table]
    logit_rows: torch.Tensor
    """The rows to sample from; may be empty."""
