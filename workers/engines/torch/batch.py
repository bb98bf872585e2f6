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
    """int64 `[sequences, n]`. Column `j` has index `first + j`; padding is page 0, whoever's it is."""
    first: torch.Tensor
    """int64 `[sequences]`. Above 0 only in a sliding plane."""

    def lookup(self, sequences: torch.Tensor, indexes: torch.Tensor) -> torch.Tensor:
        """The pages at these indexes. An index outside the table gives some page, for the caller to mask."""
        columns = (indexes - self.first[sequences]).clamp(0, self.pages.shape[1] - 1)
        return self.pages[sequences, columns]


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, end to end.

    In each plane, a chunk's table covers `Plane.span(start)` and the pages of all its new tokens (of all
    groups that they complete, if the plane does not slide). Slots that were never written are zero.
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
