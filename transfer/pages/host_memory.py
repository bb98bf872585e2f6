"""Host memory for pages, which the system hands over while the worker already starts and serves."""

import ctypes
import mmap
import threading
from contextlib import suppress

import numpy as np
import numpy.typing as npt
import torch

_MADV_POPULATE_WRITE = 23
_PIECE_BYTES = 2**21
"""The process can map no other memory while one is handed over."""


def zeros(size: int) -> torch.Tensor:
    """So many bytes. All are taken soon, and not only under load, where a step would wait for each."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Attention reads a little of many pages, so it gains from huge memory pages where the system has them.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, dtype=np.uint8)
    threading.Thread(target=_populate, args=(memory,), name="baton-memory", daemon=True).start()
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _populate(memory: npt.NDArray[np.uint8]) -> None:
    """Changes no byte, so the memory may be in use. Linux before 5.14 refuses, and gives it at first use."""
    madvise = ctypes.CDLL(None).madvise  # `mmap.madvise` would keep the GIL.
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for start in range(0, len(memory), _PIECE_BYTES):
        piece = memory[start : start + _PIECE_BYTES]
        madvise(piece.ctypes.data, len(piece), _MADV_POPULATE_WRITE)
