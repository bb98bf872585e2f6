"""Keeps the kernels that vLLM and its libraries compile, where no other user can put code in their place."""

import logging
import os
from pathlib import Path

from workers.permissions import exposure, own_temp_folder

log = logging.getLogger(__name__)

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
    """Before vLLM is imported. A variable that is set holds, if its folder is safe."""
    root = _choose(_ROOT, Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm"))
    for variable, name in _FOLDERS.items():
        _choose(variable, root / name)


def _choose(variable: str, default: Path) -> Path:
    folder = Path(os.environ.get(variable) or default).expanduser().absolute()
    if problem := _problem(folder):
        folder = own_temp_folder(f"baton-{variable.lower()}")
        log.warning("Compiled kernels go to %s, since %s, or set %s.", folder, problem, variable)
    os.environ[variable] = str(folder)
    return folder


def _problem(folder: Path) -> str | None:
    try:
        _make_private(folder)
    except OSError as error:
        return f"{folder} cannot be made: {error.strerror}; make it"
    return exposure(folder) or (None if os.access(folder, os.W_OK) else f"{folder} is read-only; change that")


def _make_private(folder: Path) -> None:
    """`parents=True` would leave the parents' modes to the umask."""
    if not folder.parent.exists():
        _make_private(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
