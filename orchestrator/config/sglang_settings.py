"""The SGLang options of each pool, from the settings that the user has `given`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from workers.api.sglang_options import ALIKE_IN_BOTH_POOLS, by_field, check_options
from workers.api.vllm_options import UnsupportedError

KEYS = ("sglang_options", "prefill_sglang_options", "decode_sglang_options")
# Baton's defaults for these suit a CPU, so they count as options only where they are set.
_RENAMED = {
    "page_tokens": "page_size",
    "cache_tokens": "max_total_tokens",
    "chunk_tokens": "chunked_prefill_size",
    "max_sequences": "max_running_requests",
}


def pool_options(given: Mapping[str, Any], role: str) -> dict[str, Any]:
    if given.get("engine") != "sglang":
        return {}
    options = {theirs: given[ours] for ours, theirs in _RENAMED.items() if given.get(ours) is not None}
    for scope in ("", f"{role}_"):
        if (gpus := given.get(f"{scope}gpus_per_worker")) and (gpus > 1 or "tp_size" in options):
            options["tp_size"] = math.ceil(gpus)
        options |= by_field(given.get(f"{scope}sglang_options"))
    return options


def check(given: Mapping[str, Any], roles: Iterable[str]) -> None:
    """Raises `ValueError`."""
    if (engine := given.get("engine", "torch")) != "sglang":
        if key := next((key for key in KEYS if given.get(key)), None):
            raise ValueError(f"{key} is set, but the engine is {engine}; use --engine sglang")
        return
    if given.get("index_dtype", "auto") != "auto":
        raise ValueError("index_dtype is for the torch engine; set kv_cache_dtype in sglang_options instead")
    pools = {role: pool_options(given, role) for role in roles}
    for role, options in pools.items():
        try:
            check_options(options)
        except UnsupportedError as error:
            raise ValueError(f"in the {role} pool, {error}") from None
    for scope in ("", "prefill_", "decode_"):
        gpus_key, key = f"{scope}gpus_per_worker", f"{scope}sglang_options"
        gpus, size = given.get(gpus_key), by_field(given.get(key)).get("tp_size")
        if gpus and size and size != math.ceil(gpus):
            raise ValueError(
                f"{gpus_key} is {gpus:g}, but tp_size is {size} in {key}; "
                f"each rank takes one GPU, so remove {gpus_key} or the option"
            )
    if "prefill" in pools:
        _check_alike({"tp_size": 1} | pools["prefill"], {"tp_size": 1} | pools["decode"])


def _check_alike(prefill: Mapping[str, Any], decode: Mapping[str, Any]) -> None:
    for name in ALIKE_IN_BOTH_POOLS:
        if (prefill.get(name) or None) != (decode.get(name) or None):
            raise ValueError(
                f"SGLang's option {name} is {prefill.get(name, 'unset')} for prefill and "
                f"{decode.get(name, 'unset')} for decode, but it shapes the pages; give both pools the same"
            )
