"""The settings that follow from the machine: device, dtype, determinism and the size of the pools."""

import ctypes
from bisect import bisect_right
from contextlib import suppress

import torch

from transfer.pages.layout import Layout, Plane
from workers.api.config import EngineConfig
from workers.checkpoint.files import Checkpoint, CheckpointError
from workers.engines.torch.kernels import library
from workers.engines.torch.kernels.half_weights import HalfWeight
from workers.engines.torch.options import ModelOptions
from workers.engines.torch.servable import host_memory
from workers.engines.torch.weights import Weights

# Several workers share a host, so a pool on the CPU stays modest.
_CPU_POOL_BYTES = 2**30
_CPU_POOL_TOKENS = 2**17
_CUDA_POOL_SHARE = 0.8
_TYPICAL_TOKENS = 128


def model_options(config: EngineConfig, checkpoint: Checkpoint) -> ModelOptions:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise CheckpointError("the device is set to cuda, but torch sees no GPU; check the driver or use cpu")
    device = torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
    dtype = _native_dtype(device, checkpoint) if config.dtype == "auto" else getattr(torch, config.dtype)
    on_cpu = device.type == "cpu"
    deterministic = on_cpu if config.deterministic is None else config.deterministic
    # The kernels compute in float32. Torch can use a CPU's bfloat16 units, but rounds by the batch's size.
    native = dtype == torch.bfloat16 and not deterministic and torch.cpu._is_avx512_bf16_supported()
    kernels = library.load() if on_cpu and not native else None
    return ModelOptions(dtype, device, config.page_tokens, config.index_dtype, deterministic, kernels)


def _native_dtype(device: torch.device, checkpoint: Checkpoint) -> torch.dtype:
    if device.type == "cpu":
        # On every CPU, so that unlike hosts can exchange pages. Weights that are saved in 16 bits stay so.
        return torch.float32
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 and stored != "float16" else torch.float16


def weight_bytes(weights: Weights, options: ModelOptions) -> int:
    """What the weights take once they are loaded."""
    stay_narrow = options.kernels or (options.device.type == "cpu" and HalfWeight.is_available())
    narrow = weights.narrow_elements if stay_narrow else 0
    return 2 * narrow + options.dtype.itemsize * (weights.elements - narrow)


def memory(device: torch.device, gpu_share: float) -> int:
    """The bytes that this worker could still use."""
    if device.type == "cpu":
        return host_memory()
    # Workers that share a GPU start together, so what is free now may be the others' to take.
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * gpu_share) - torch.cuda.memory_reserved(device))


def return_freed_memory() -> None:
    """Loading leaves holes between the packed weights, which the allocators would keep."""
    torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def pool_sizes(layout: Layout, tokens: int, config: EngineConfig) -> dict[str, int]:
    """Pages for `tokens` tokens and, in sliding planes, for the sequences that so many tokens make."""
    sequences = min(max(2, tokens // _TYPICAL_TOKENS), 2 * config.max_sequences)

    def pages(plane: Plane) -> int:
        if plane.lookback is None:
            return -(-tokens // plane.page_tokens)
        # A sequence holds its present span and that of its last resume point.
        span = -(-(plane.lookback + plane.ratio) // plane.page_tokens) + 1
        return 2 * span * sequences + -(-config.chunk_tokens // plane.page_tokens) + 1

    return {plane.name: pages(plane) for plane in layout.planes}


def cache_tokens(layout: Layout, config: EngineConfig, device: torch.device, context: int) -> int:
    """How many tokens the pools hold. Call it once the weights are loaded."""

    def size(tokens: int) -> int:
        return sum(
            layout[name].page_bytes * pages for name, pages in pool_sizes(layout, tokens, config).items()
        )

    available = memory(device, config.gpu_share)
    if config.cache_tokens is not None:
        tokens = config.cache_tokens
    else:
        if device.type == "cpu":
            budget, most = min(_CPU_POOL_BYTES, available // 8), _CPU_POOL_TOKENS
        else:
            budget, most = int(available * _CUDA_POOL_SHARE), 2 * config.max_sequences * context
        # A context that was asked for by name must fit, whatever the budget.
        tokens = max(
            bisect_right(range(1, most + 1), budget, key=size), config.max_length or layout.resume_tokens
        )
    if size(tokens) > available:
        raise CheckpointError(
            f"a cache of {tokens} tokens takes {size(tokens) / 2**30:.1f} GiB, but {device.type} memory has "
            f"{available / 2**30:.1f} GiB; lower cache_tokens or max_length"
        )
    return tokens
