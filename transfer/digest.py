"""Digests of page contents, taken where the pages are."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from xxhash import xxh3_64_intdigest

HOST_DIGEST = "xxh3-64"


def on_host(segments: Sequence[torch.Tensor], pages: Sequence[int]) -> npt.NDArray[np.uint64]:
    """Each segment's hash seeds the next, which binds bytes to their layer."""
    digests = [0] * len(pages)
    for segment in segments:
        digests = list(map(xxh3_64_intdigest, map(segment.numpy().__getitem__, pages), digests))
    return np.array(digests, dtype=np.uint64)
