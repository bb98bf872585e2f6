"""Finds and loads the compiled kernels.

The C checks nothing. Its callers here check every shape and index first, and ctypes releases the GIL for each
call.
"""

import ctypes
import logging
import platform
from ctypes import c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from workers.engines.torch.kernels import build

logger = logging.getLogger(__name__)

VERSION = "1"
"""Raise it whenever a result's bits change: workers exchange pages only if theirs are equal."""

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# Attention keeps a block of keys and its queries on the stack.
_MOST_HEADS, _WIDEST_HEAD = 128, 1024

_FEATURES = {"avx512": ("avx512_f", "avx2", "fma3", "f16c"), "avx2": ("avx2", "fma3", "f16c"), "neon": ()}
_TYPES = {"p": c_void_p, "i": c_int64, "f": c_float}
_SIGNATURES = {
    "pack": "ppi",
    "unpack": "pppi",
    "matmul": "ppipifi",
    "rms_norm": "ppiipfi",
    "write_state": "ppppp",
    "mix": "pppi",
    "sparse_attention": "pppiipii",
    "search": "ppppi",
}


class Kernels(ctypes.CDLL):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.instruction_set = path.name.partition("-")[0]
        for name, signature in _SIGNATURES.items():
            function = getattr(self, name)
            function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None


def instruction_sets() -> list[str]:
    """Those that this CPU runs, the best first."""
    features = torch.cpu.get_capabilities()
    names = build.INSTRUCTION_SETS.get(platform.machine(), {})
    return [name for name in names if all(features.get(feature) for feature in _FEATURES[name])]


@cache
def load() -> Kernels | None:
    """The best kernels for this CPU. If there are none, the log says so once."""
    if not (names := instruction_sets()):
        logger.warning("the CPU kernels need AVX2 or 64-bit ARM, so models run on torch, which is slower")
        return None
    try:
        return Kernels(build.FOLDER / build.library_name(names[0]))
    except OSError as error:
        logger.warning(
            "the CPU kernels are not built, so models run on torch, which is slower; "
            "install gcc and run `python -m %s` (%s)",
            build.__name__,
            error,
        )
        return None


def check_heads(heads: int, width: int) -> None:
    """`heads` is the number that share a key."""
    if not (0 < heads <= _MOST_HEADS and 0 < width <= _WIDEST_HEAD):
        raise IndexError(
            f"a key may have {_MOST_HEADS} heads of {_WIDEST_HEAD} channels, not {heads} of {width}"
        )


def address(tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int | None:
    """Where a dense tensor of just this shape begins. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise IndexError(
            f"a kernel needs dense {dtype} {list(shape)} on the CPU, not {tensor.dtype} {list(tensor.shape)} "
            f"with strides {list(tensor.stride())} on {tensor.device}"
        )
    return tensor.data_ptr()


def indexes(tensor: Tensor, *shape: int, below: int, of: str) -> int | None:
    """The `address` of int64 numbers, which must be from 0 to just `below` a limit."""
    start = address(tensor, *shape, dtype=torch.int64)
    # Unsigned, a negative number is a large one.
    if tensor.numel() and int(tensor.numpy().view("uint64").max()) >= below:
        raise IndexError(f"{of} must be from 0 to {below - 1}, not {tensor.min()} to {tensor.max()}")
    return start
