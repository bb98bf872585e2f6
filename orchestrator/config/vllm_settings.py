"""The vLLM options of each pool, from the settings that the user has `given`."""

from collections.abc import Iterable, Mapping
from typing import Any

from workers.api.vllm_options import UnsupportedError, check_options, tensor_parallel_size

KEYS = ("vllm_options", "prefill_vllm_options", "decode_vllm_options")
# Baton's defaults for these suit the torch engine, so vLLM keeps its own unless they are set.
_RENAMED = {
    "page_tokens": "block_size",
    "chunk_tokens": "max_num_batched_tokens",
    "max_sequences": "max_num_seqs",
}
_TORCH_ONLY = {"cache_tokens": "kv_cache_memory_bytes", "index_dtype": "kv_cache_dtype"}


def pool_options(given: Mapping[str, Any], role: str) -> dict[str, Any]:
    if given.get("engine") != "vllm":
        return {}
    options = {theirs: given[ours] for ours, theirs in _RENAMED.items() if ours in given}
    if "chunk_tokens" in given and "max_sequences" in given:
        # As on the torch engine, a step has a token for each sequence.
        options["max_num_batched_tokens"] = max(given["chunk_tokens"], given["max_sequences"])
    for layer in (given.get("vllm_options"), given.get(f"{role}_vllm_options")):
        options |= {
            name.replace("-", "_"): value for name, value in (layer or {}).items() if value is not None
        }
    return options


def check(given: Mapping[str, Any], roles: Iterable[str]) -> None:
    """Raises `ValueError`."""
    if (engine := given.get("engine", "torch")) != "vllm":
        if key := next((key for key in KEYS if given.get(key)), None):
            raise ValueError(f"{key} is set, but the engine is {engine}; use --engine vllm")
        return
    for ours, theirs in _TORCH_ONLY.items():
        if given.get(ours) not in (None, "auto"):
            raise ValueError(f"{ours} is for the torch engine; set {theirs} in vllm_options instead")
    pools = {role: pool_options(given, role) for role in roles}
    for role, options in pools.items():
        try:
            check_options(options)
        except UnsupportedError as error:
            raise ValueError(f"in the {role} pool, {error}") from None
    if len({tensor_parallel_size(options) for options in pools.values()}) > 1:
        sizes = " and ".join(f"{tensor_parallel_size(options)} for {role}" for role, options in pools.items())
        raise ValueError(f"tensor_parallel_size is {sizes}; each rank reads its twin, so make them equal")
    if tensor_parallel_size(pools["decode"]) > 1 and given.get("gpus_per_worker") is not None:
        raise ValueError("tensor_parallel_size gives each worker its GPUs; remove gpus_per_worker")
