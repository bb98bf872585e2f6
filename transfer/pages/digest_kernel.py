"""The Triton kernel behind `digest.with_triton`. It reads pages where they lie, at any stride."""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


@triton.jit
def _add_block(  # type: ignore[no-untyped-def]
    sums, pool, rows, weights, stride, width, offset, item_bytes: tl.constexpr, block: tl.constexpr
):
    page = tl.program_id(0)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    items = tl.load(pool + tl.load(rows + page) * stride + columns, mask=inside, other=0).to(tl.int64)
    # A byte counts as its word would if the word's other bytes were zero.
    at = offset + columns * item_bytes
    words = (items & 0xFFFFFFFF) << (at % 4 * 8).to(tl.int64)
    tl.atomic_add(
        sums + page, tl.sum(words * tl.load(weights + at // 4, mask=inside, other=0)), sem="relaxed"
    )


def add_segment(
    sums: torch.Tensor, segment: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor, offset: int
) -> None:
    """Add to each page's sum the share of a segment that begins `offset` bytes into the page."""
    aligned = all(n % 4 == 0 for n in (offset, segment.shape[1], segment.stride(0), segment.storage_offset()))
    items = segment.view(torch.int32) if aligned else segment
    grid = (len(rows), triton.cdiv(items.shape[1], _BLOCK))
    _add_block[grid](
        sums, items, rows, weights, items.stride(0), items.shape[1], offset, items.itemsize, _BLOCK
    )
