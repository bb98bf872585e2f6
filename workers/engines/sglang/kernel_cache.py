"""Keeps the kernels that SGLang and its libraries compile in one safe folder."""

import os
from pathlib import Path

from workers.engines.base.kernel_folders import choose_folder

# The names are SGLang's, so what it has compiled by itself is found again.
_FOLDERS = {
    "CUDA_CACHE_PATH": "nv",
    "FLASHINFER_WORKSPACE_BASE": "",
    "HUMMING_CACHE_DIR": "humming/cache",
    "SGLANG_DG_CACHE_DIR": "deep_gemm",
    "SGLANG_JIT_CACHE_DIR": "jit",
    "TILELANG_CACHE_DIR": "tilelang",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TVM_FFI_CACHE_DIR": "tvm_ffi",
}
_OFF_IF_EMPTY = "SGLANG_CUTE_AOT_CACHE_DIR"


def choose_kernel_cache() -> None:
    """Before SGLang's processes start."""
    root = choose_folder("SGLANG_CACHE_DIR", Path("~/.cache/sglang"))
    for variable, name in _FOLDERS.items():
        choose_folder(variable, root / name)
    if os.environ.get(_OFF_IF_EMPTY) != "":
        choose_folder(_OFF_IF_EMPTY, root / "cute_aot")
