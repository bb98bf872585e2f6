"""Keeps the page tables on the device between steps, so that a step writes only the entries that changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from transfer.pages.layout import PageTable, Plane
from workers.engines.base.tensors import to_device
from workers.engines.torch.batch import Table
from workers.engines.torch.paging import step_span

_SPARE_ENTRIES = 64
_SMALL_BUFFER = 2**15


@dataclass(slots=True)
class _Copy:
    """One sequence's part of the buffer."""

    table: PageTable
    """Held, so that no other table gets its `id`."""
    offset: int
    limit: int
    """There is room for the indexes below this."""
    settled: int
    """The entries below this index are in the buffer, and are final."""


def _room(span: range) -> int:
    return 2 * len(span) + _SPARE_ENTRIES


class TableBuffer:
    """One plane's. It knows a sequence by its table, which is a new object whenever the sequence starts anew.

    A page may be swapped for its twin in the prefix cache right after the step that fills it, but not later.
    Copies are laid end to end. Once the buffer is full, those of the present step move to a new one. So they
    do once it is far too large for them, since the CPU kernels check every entry in each step.
    """

    def __init__(self, plane: Plane, device: torch.device) -> None:
        self._plane, self._device = plane, device
        self._pages = torch.zeros(0, dtype=torch.int64, device=device)
        self._used = 0
        self._copies: dict[int, _Copy] = {}

    def update(self, chunks: Sequence[tuple[PageTable, int, int]]) -> Table:
        """Each chunk is a sequence's table, and the start and end of the tokens to compute."""
        spans = [step_span(self._plane, start, end) for _, start, end in chunks]
        copies = self._place([table for table, _, _ in chunks], spans)
        places: list[int] = []
        pages: list[int] = []
        for copy, span, (table, start, _) in zip(copies, spans, chunks, strict=True):
            changed = range(max(copy.settled, span.start), span.stop)
            places += range(copy.offset + changed.start, copy.offset + changed.stop)
            pages += map(table.__getitem__, changed)
            copy.settled = min(start // self._plane.page_tokens, span.stop)
        where, what = to_device([places, pages], self._device)
        self._pages.index_copy_(0, where, what)
        bounds = [copy.offset for copy in copies], [s.start for s in spans], [s.stop for s in spans]
        return Table(self._pages, *to_device(bounds, self._device))

    def _place(self, tables: Sequence[PageTable], spans: Sequence[range]) -> list[_Copy]:
        """A copy for each table, with room for its span."""
        old_pages, known = self._pages, [self._copies.get(id(table)) for table in tables]
        moving = [i for i, copy in enumerate(known) if copy is None or copy.limit <= spans[i].stop]
        size, fitting = len(old_pages), 2 * sum(map(_room, spans))
        if self._used + sum(_room(spans[i]) for i in moving) > size or size > max(8 * fitting, _SMALL_BUFFER):
            self._pages = old_pages.new_zeros(fitting)
            self._used, self._copies, moving = 0, {}, list(range(len(tables)))
        for i in moving:
            old, span = known[i], spans[i]
            new = _Copy(tables[i], self._used - span.start, span.start + _room(span), span.start)
            if old and old.settled > span.start:
                kept = old_pages[old.offset + span.start : old.offset + old.settled]
                self._pages[self._used : self._used + len(kept)] = kept
                new.settled = old.settled
            self._copies[id(new.table)] = new
            self._used += _room(span)
        return [self._copies[id(table)] for table in tables]
