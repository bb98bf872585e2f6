"""The vLLM options of each pool, from a deployment's settings."""

from typing import TYPE_CHECKING, Any

from workers.api.vllm_options import UnsupportedError, check_options, tensor_parallel_size

if TYPE_CHECKING:
    from orchestrator.config.settings import Config

KEYS = ("vllm_options", "prefill_vllm_options", "decode_vllm_options")
# Baton's defaults for these suit the torch engine, so vLLM keeps its own unless they are set.
_RENAMED = {
    "page_tokens": "block_size",
    "chunk_tokens": "max_num_batched_tokens",
    "max_sequences": "max_num_seqs",
}
_TORCH_ONLY = {"cache_tokens": "kv_cache_memory_bytes", "index_dtype": "kv_cache_dtype"}


def pool_options(config: "Config", role: str) -> dict[str, Any]:
    if config.engine != "vllm":
        return {}
    options = {
        theirs: getattr(config, ours) for ours, theirs in _RENAMED.items() if ours in config.model_fields_set
    }
    for layer in (config.vllm_options, getattr(config, f"{role}_vllm_options")):
        options |= {
            name.replace("-", "_"): value for name, value in (layer or {}).items() if value is not None
        }
    return options


def ranks(config: "Config") -> int:
    """The tensor-parallel size of every worker."""
    return tensor_parallel_size(pool_options(config, "decode"))


def check(config: "Config") -> None:
    """Raises `ValueError`."""
    if config.engine != "vllm":
        if key := next((key for key in KEYS if getattr(config, key)), None):
            raise ValueError(f"{key} is set, but the engine is {config.engine}; use --engine vllm")
        return
    for ours, theirs in _TORCH_ONLY.items():
        if getattr(config, ours) != type(config).model_fields[ours].default:
            raise ValueError(f"{ours} is for the torch engine; set {theirs} in vllm_options instead")
    pools = {role: pool_options(config, role) for role in config.pools}
    for role, options in pools.items():
        try:
            check_options(options)
        except UnsupportedError as error:
            raise ValueError(f"in the {role} pool, {error}") from None
    if len({tensor_parallel_size(options) for options in pools.values()}) > 1:
        sizes = " and ".join(f"{tensor_parallel_size(options)} for {role}" for role, options in pools.items())
        raise ValueError(f"tensor_parallel_size is {sizes}; each rank reads its twin, so make them equal")
    if ranks(config) > 1 and config.gpus_per_worker is not None:
        raise ValueError("tensor_parallel_size gives each worker its GPUs; remove gpus_per_worker")


def with_gpu_share(config: "Config", gpus: float) -> "Config":
    """Left alone, the first vLLM on a shared GPU would take nearly all of its memory."""
    if config.engine != "vllm" or not 0 < gpus < 1:
        return config
    options = {"gpu_memory_utilization": round(0.9 * gpus, 3), **(config.vllm_options or {})}
    return config.model_copy(update={"vllm_options": options})
