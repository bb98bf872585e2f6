"""Keeps the kernels that vLLM and its libraries compile in one safe folder."""

import os
from pathlib import Path

from workers.engines.base.kernel_folders import choose_folder

_ROOT = "VLLM_CACHE_ROOT"
# By default these lie all over the home folder, which a pod loses, and some in the shared /tmp.
_FOLDERS = {
    "CUDA_CACHE_PATH": "cuda",
    "CUTE_DSL_CACHE_DIR": "cute_dsl",
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash_attention",
    "QUACK_CACHE_DIR": "quack",
    "TILELANG_CACHE_DIR": "tilelang",
    "TRITON_CACHE_DIR": "triton",
    "TVM_FFI_CACHE_DIR": "tvm_ffi",
}


def choose_kernel_cache() -> None:
    """Before vLLM is imported."""
    root = choose_folder(_ROOT, Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm"))
    for variable, name in _FOLDERS.items():
        choose_folder(variable, root / name)
