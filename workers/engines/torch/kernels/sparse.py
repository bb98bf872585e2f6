"""DeepSeek's indexer and sparse attention in compiled code."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from workers.engines.torch.kernels.library import FORMATS, Kernels, address, check_heads, indexes

_FLOAT8 = 3


class _Entries(ctypes.Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("width", "bytes", "format")))


class _Selection(ctypes.Structure):
    _fields_ = (("entries", _Entries), ("slots", c_void_p), ("hidden", c_void_p), ("count", c_int64))


class _Search(ctypes.Structure):
    _fields_ = (
        ("entries", _Entries),
        *((name, c_void_p) for name in ("counts", "tables", "pages")),
        *((name, c_int64) for name in ("page_entries", "page_slots", "rows", "heads", "top_k")),
    )


def _describe(entries: Tensor, width: int) -> _Entries:
    """An entry is a row of floats, or of bytes: fp8 numbers and then their float32 scale."""
    form, columns = (_FLOAT8, width + 4) if entries.dtype == torch.uint8 else (FORMATS[entries.dtype], width)
    start = address(entries, entries.shape[0], columns, dtype=entries.dtype)
    return _Entries(start, width, columns * entries.itemsize, form)


def attend(
    kernels: Kernels, queries: Tensor, keys: Sequence[tuple[Tensor, Tensor, Tensor]], sinks: Tensor
) -> Tensor:
    """Attention of scaled `queries [rows, heads, width]` to keys that are also the values.

    Each of `keys` is entries, the rows' slots among them `[rows, n]`, and which of those are hidden.
    """
    rows, heads, width = queries.shape
    check_heads(heads, width)
    selections = (_Selection * len(keys))()
    for i, (entries, slots, hidden) in enumerate(keys):
        count = slots.shape[-1]
        selections[i] = _Selection(
            _describe(entries, width),
            indexes(slots, rows, count, below=entries.shape[0], of="slots"),
            address(hidden, rows, count, dtype=torch.bool),
            count,
        )
    given, out = (address(queries, rows, heads, width), address(sinks, heads)), torch.empty_like(queries)
    kernels.sparse_attention(
        out.data_ptr(), *given, rows, heads, byref(selections[0]), len(keys), torch.get_num_threads()
    )
    return out


class Index(NamedTuple):
    """Row `r` has `counts[r]` entries, in the pages from `pages[tables[r]]` on."""

    counts: Tensor
    tables: Tensor
    pages: Tensor
    page_entries: int
    page_slots: int
    """From one page's first entry to the next page's."""


def search(
    kernels: Kernels, queries: Tensor, head_weights: Tensor, entries: Tensor, index: Index, top_k: int
) -> Tensor:
    """Each row's `top_k` entries by `sum over heads of weight * relu(query . key)`, ascending.

    A tie goes to the earlier entry. A row with no more than `top_k` gets the numbers up to that.
    """
    (rows, heads, width), listed = queries.shape, index.pages.shape[0]
    check_heads(heads, width)
    if min(top_k, index.page_entries, index.page_slots) < 1:
        raise IndexError("a search needs a top-k and pages of at least 1")
    pool = (entries.shape[0] - index.page_entries) // index.page_slots + 1
    fields = _Search(
        _describe(entries, width),
        indexes(index.counts, rows, below=2**32, of="the numbers of entries"),
        indexes(index.tables, rows, below=listed + 1, of="the starts of page tables"),
        indexes(index.pages, listed, below=pool, of="pages"),
        *(index.page_entries, index.page_slots, rows, heads, top_k),
    )
    ends = index.tables - index.counts // -index.page_entries
    indexes(ends, rows, below=listed + 1, of="the ends of page tables")
    out = torch.empty(rows, top_k, dtype=torch.int64)
    given = address(queries, rows, heads, width), address(head_weights, rows, heads)
    kernels.search(out.data_ptr(), *given, byref(fields), torch.get_num_threads())
    return out
