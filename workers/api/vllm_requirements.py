"""What vLLM's ranks need of a model and a host. It would tell only after loading, or by a crash."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from workers.api.vllm_options import UnsupportedError

# The rings of vLLM's message queues. It checks each against the free space, but not their sum.
_WORKER_QUEUE_BYTES = (160 + 24) << 20
_RANK_QUEUE_BYTES = 240 << 20
_OLDEST_NVCC = (12, 9)
NVCC_SECONDS = 60


def check_heads(model: Mapping[str, Any], pool_ranks: Collection[int]) -> None:
    """Pools of these sizes must each divide the heads of `model`, a config.json."""
    model = model.get("text_config") or model
    heads = model.get("num_attention_heads")
    kv_heads = model.get("num_key_value_heads") or heads
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        return
    for ranks in pool_ranks:
        if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
            raise UnsupportedError(
                f"the model's {heads} attention heads and {kv_heads} KV heads do not divide evenly among "
                f"{ranks} ranks; change that pool's tensor_parallel_size or GPUs for a worker"
            )


def check_shared_memory(workers: Collection[int]) -> None:
    """`workers` has the ranks of each that is to start on this host. A full /dev/shm kills with SIGBUS."""
    needed = sum(_WORKER_QUEUE_BYTES + ranks * _RANK_QUEUE_BYTES for ranks in workers if ranks > 1)
    if needed and (free := shutil.disk_usage("/dev/shm").free) < needed:
        raise UnsupportedError(
            f"/dev/shm has {free >> 20} MiB free, but the queues of vLLM's ranks take up to {needed >> 20} "
            "MiB; mount 16 GiB there, as with docker run --shm-size 16g"
        )


def check_nvcc(environ: Mapping[str, str]) -> None:
    """Looks where DeepGEMM does. It compiles the kernels of DeepSeek's indexer as they first run."""
    home = environ.get("CUDA_HOME") or environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc", path=environ.get("PATH", os.defpath))
    nvcc = environ.get("DG_JIT_NVCC_COMPILER") or on_path or str(Path(home or "/usr/local/cuda", "bin/nvcc"))
    if shutil.which(nvcc):
        said = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=NVCC_SECONDS)
        release = re.search(r"release (\d+)\.(\d+)", said.stdout)
        if not release or (int(release[1]), int(release[2])) >= _OLDEST_NVCC:
            return
        problem = f"{nvcc} is {release[0]}"
    else:
        problem = f"there is no {nvcc}"
    raise UnsupportedError(
        f"vLLM compiles this model's sparse attention with nvcc, but {problem}; install a CUDA toolkit, "
        f"{'.'.join(map(str, _OLDEST_NVCC))} or newer, and set CUDA_HOME to it"
    )


def check_ninja(environ: Mapping[str, str]) -> None:
    if not shutil.which("ninja", path=environ.get("PATH", os.defpath)):
        raise UnsupportedError(
            "on this GPU the model's attention needs FlashInfer, which builds its kernels with ninja, but "
            "there is none on PATH; run pip install ninja"
        )
