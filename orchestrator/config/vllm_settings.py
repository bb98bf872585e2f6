"""The vLLM options of each pool, from the settings that the user has `given`."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from workers.api.vllm_options import (
    UnsupportedError,
    cached_drafter,
    check_options,
    speculation,
    tensor_parallel_groups,
    tensor_parallel_size,
)

KEYS = ("vllm_options", "prefill_vllm_options", "decode_vllm_options")
GPU_KEYS = ("gpus_per_worker", "prefill_gpus_per_worker", "decode_gpus_per_worker")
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
    layers = {scope: _spelled_alike(given.get(f"{scope}vllm_options")) for scope in ("", f"{role}_")}
    groups = tensor_parallel_groups(layers[""] | layers[f"{role}_"])
    for scope, layer in layers.items():
        if (gpus := given.get(f"{scope}gpus_per_worker")) and (gpus > 1 or "tensor_parallel_size" in options):
            options["tensor_parallel_size"] = math.ceil(gpus / groups)
        options |= layer
    return options


def with_one_revision(given: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's `revision` is Baton's, since Baton fetches the model. Raises `ValueError`."""
    settings, revisions = dict(given), []
    for key in KEYS:
        options = given.get(key)
        with suppress(ValueError):  # Its own field says what is wrong.
            options = json.loads(options) if isinstance(options, str) else options
        if isinstance(options, dict) and "revision" in options:
            settings[key] = {name: value for name, value in options.items() if name != "revision"}
            revisions.append(options["revision"])
    # As in vLLM, it means nothing beside a folder.
    if any(revisions) and not Path(str(given.get("model"))).expanduser().is_dir():
        first, *others = filter(None, [given.get("revision"), *revisions])
        if any(other != first for other in others):
            raise ValueError("revision and vLLM's options name different revisions; set only revision")
        settings["revision"] = first
    return settings


def check(given: Mapping[str, Any], roles: Iterable[str]) -> None:
    """Raises `ValueError`."""
    if (engine := given.get("engine", "torch")) != "vllm":
        if key := next((key for key in KEYS if given.get(key)), None):
            raise ValueError(f"{key} is set, but the engine is {engine}; use --engine vllm")
        if engine == "torch" and (key := next((key for key in GPU_KEYS if (given.get(key) or 0) > 1), None)):
            raise ValueError(
                f"{key} is above 1, but the torch engine uses one GPU; use --engine vllm or sglang"
            )
        return
    for ours, theirs in _TORCH_ONLY.items():
        if given.get(ours) not in (None, "auto"):
            raise ValueError(f"{ours} is for the torch engine; set {theirs} in vllm_options instead")
    pools = {role: pool_options(given, role) for role in roles}
    for role, options in pools.items():
        try:
            check_options(options, disaggregated="prefill" in pools)
        except UnsupportedError as error:
            raise ValueError(f"in the {role} pool, {error}") from None
    if len(set((drafters := {role: cached_drafter(each) for role, each in pools.items()}).values())) > 1:
        named = " and ".join(f"{drafter or 'none'} for {role}" for role, drafter in drafters.items())
        raise ValueError(
            f"the drafter with a cache is {named}; prefill computes that cache too, "
            "so give speculative_config in vllm_options, for both pools"
        )
    groups = tensor_parallel_groups(pools["decode"])
    if math.ceil(given.get("decode_gpus_per_worker") or given.get("gpus_per_worker") or 0) % groups:
        raise ValueError(f"a worker has {groups} tensor-parallel groups; give it a multiple of {groups} GPUs")
    for gpus_key, key in zip(GPU_KEYS, KEYS, strict=True):
        gpus, size = given.get(gpus_key), _spelled_alike(given.get(key)).get("tensor_parallel_size")
        if gpus and size and size * groups != math.ceil(gpus):
            raise ValueError(
                f"{gpus_key} is {gpus:g}, but tensor_parallel_size is {size} in {key}; "
                f"each rank takes one GPU, so remove {gpus_key} or the option"
            )
    if len({tensor_parallel_size(each) for each in pools.values()}) > 1:
        _check_unequal(given, pools)


def _check_unequal(given: Mapping[str, Any], pools: Mapping[str, Mapping[str, Any]]) -> None:
    if given.get("deterministic"):
        raise ValueError(
            "pools of unequal tensor_parallel_size round differently, so an answer would depend on which "
            "computed its prompt; make the sizes equal, or drop deterministic"
        )
    for role, options in pools.items():
        size = speculation(options).get("draft_tensor_parallel_size")
        if cached_drafter(options) and size not in (None, tensor_parallel_size(options)):
            raise ValueError(
                f"draft_tensor_parallel_size is {size} in the {role} pool, but pools of unequal "
                "tensor_parallel_size cut a drafter's cache as they cut the model's; remove it"
            )


def _spelled_alike(options: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name.replace("-", "_"): value for name, value in (options or {}).items() if value is not None}
