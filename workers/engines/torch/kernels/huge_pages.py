"""Memory for weights. A step of few rows waits for them, and they come a third faster from huge pages."""

import math
import mmap
import threading
from contextlib import suppress

import torch

_SLAB_BYTES = 2**27
_CACHE_LINE = 64


class _Slab(threading.local):
    """Most weights are smaller than a huge page, so they share a mapping, which the last of them frees."""

    memory: mmap.mmap | None = None
    used = 0


_slab = _Slab()


def zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    count = math.prod(shape)
    size = -(-count * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
    if _slab.memory is None or _slab.used + size > len(_slab.memory):
        # What is never written takes no memory.
        _slab.memory, _slab.used = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE), 0
        with suppress(AttributeError, OSError):
            _slab.memory.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(_slab.memory, dtype=dtype, count=count, offset=_slab.used)
    _slab.used += size
    return tensor.view(shape)
