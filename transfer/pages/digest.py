"""Digests of page contents, taken where the pages are.

On a device, a page's digest is the sum of its unsigned 32-bit words, each times a fixed random 64-bit weight,
modulo 2**64. Damage that knows nothing of the weights goes unseen about once in 2**32 at worst, and the order
of the sum does not matter. Words of 64 bits would not do: flips of their top bits cancel in pairs.
"""

import logging
from collections.abc import Sequence
from functools import cache
from hashlib import shake_128

import numpy as np
import numpy.typing as npt
import torch
from xxhash import xxh3_64_intdigest

log = logging.getLogger(__name__)

HOST_DIGEST = "xxh3-64"
DEVICE_DIGEST = "weighted-words-64"

_BATCH_BYTES = 2**24
_HOST_BATCH_BYTES = 2**22


def on_host(segments: Sequence[torch.Tensor], pages: Sequence[int]) -> npt.NDArray[np.uint64]:
    """Each segment's hash seeds the next, which binds bytes to their layer."""
    digests = [0] * len(pages)
    for segment in segments:
        # xxhash keeps the GIL for short inputs, and `map` offers it to no other thread. So go in batches.
        row, count = segment.numpy().__getitem__, max(1, _HOST_BATCH_BYTES // segment.shape[1])
        for start in range(0, len(pages), count):
            batch = slice(start, start + count)
            digests[batch] = map(xxh3_64_intdigest, map(row, pages[batch]), digests[batch])
    return np.array(digests, dtype=np.uint64)


def on_device(segments: Sequence[torch.Tensor], pages: Sequence[int]) -> npt.NDArray[np.uint64]:
    """Only the digests come to the host."""
    return (with_triton if _kernel_runs(segments[0].device) else with_torch)(segments, pages)


@cache
def _kernel_runs(device: torch.device) -> bool:
    """Triton comes with torch, but also needs a C compiler, Python's headers and a recent GPU."""
    try:
        with_triton([torch.zeros(1, 16, dtype=torch.uint8, device=device)], [0])
    except Exception as error:  # each of those fails in its own way
        log.warning("Triton does not run here (%r), so torch digests the pages, which is slower", error)
        return False
    return True


def with_triton(segments: Sequence[torch.Tensor], pages: Sequence[int]) -> npt.NDArray[np.uint64]:
    from transfer.pages.digest_kernel import add_segment

    rows = torch.tensor(pages, dtype=torch.int64, device=segments[0].device)
    weights = _weights(sum(segment.shape[1] for segment in segments), rows.device)
    sums, offset = torch.zeros_like(rows), 0
    for segment in segments if pages else ():
        add_segment(sums, segment, rows, weights, offset)
        offset += segment.shape[1]
    return sums.cpu().numpy().view(np.uint64)


def with_torch(segments: Sequence[torch.Tensor], pages: Sequence[int]) -> npt.NDArray[np.uint64]:
    rows = torch.tensor(pages, dtype=torch.int64, device=segments[0].device)
    page_bytes = sum(segment.shape[1] for segment in segments)
    weights, sums = _weights(page_bytes, rows.device), []
    for batch in rows.split(max(1, _BATCH_BYTES // page_bytes)):
        parts = [segment.index_select(0, batch) for segment in segments]
        padding = segments[0].new_zeros(len(batch), -page_bytes % 4)
        words = torch.cat([*parts, padding], dim=1).view(torch.int32).long()
        sums.append(words.bitwise_and_(0xFFFFFFFF).mul_(weights).sum(1))
    return torch.cat(sums).cpu().numpy().view(np.uint64)


@cache
def _weights(page_bytes: int, device: torch.device) -> torch.Tensor:
    """One for each word. They are odd, so that damage within one word is always seen."""
    stream = shake_128(DEVICE_DIGEST.encode()).digest(-(-page_bytes // 4) * 8)
    return torch.from_numpy(np.frombuffer(stream, dtype="<i8") | 1).to(device)
