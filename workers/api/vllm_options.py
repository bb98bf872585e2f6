"""Which of vLLM's options a pool may set. Imports neither vLLM nor torch."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

SUPPORTED_VERSIONS = ("0.32", "0.35")

_REFUSED = {
    "enable_lora": "no request can name an adapter",
    "kv_offloading_size": "it installs a second KV connector",
    "kv_transfer_config": "Baton is the KV connector",
    "logits_processors": "their state would be lost when a request resumes on another worker",
    "logprobs_mode": "Baton reports the model's own logprobs",
    "scheduling_policy": "Baton gives each request its place in the queue",
    "max_num_scheduled_tokens": "a step with fewer tokens than sequences starves some of them",
    "model": "Baton's own setting names the model",
}
_ONE_ONLY = ("data_parallel_size", "nnodes")
# These two work only without a prefill pool.
_NOT_HANDED_OFF = {
    "kv_sharing_fast_prefill": "it leaves some layers' state uncomputed",
    "enable_sleep_mode": "it moves the memory that peers read",
    "enable_extensible_kv_cache": "it moves the memory that peers read",
    "swa_bounded_replay": "it rebuilds windows outside the handoff, and only approximately",
}
_OTHER_PARALLELISM = (
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
)
_SPECULATION_SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_CACHELESS_DRAFTERS = ("ngram", "[ngram]", "ngram_gpu", "suffix", "medusa")


class UnsupportedError(Exception):
    """vLLM cannot serve under Baton like this. The message is one line that says why and what to do."""


def check_options(options: Mapping[str, Any], *, disaggregated: bool = True) -> None:
    """Refuse what cannot work. With a prefill pool, that includes state outside the handoff."""
    for name in ("tensor_parallel_size", *_OTHER_PARALLELISM):
        if type(size := options.get(name, 1)) is not int or size < 1:
            raise UnsupportedError(f"vLLM's option {name} is {size!r}; give a whole number from 1")
    for name, value in options.items():
        if name in _REFUSED and value:
            raise UnsupportedError(f"vLLM's option {name} is refused, since {_REFUSED[name]}; remove it")
        if name in _ONE_ONLY and value != 1:
            raise UnsupportedError(
                f"vLLM's option {name} must be 1, since a worker is one scheduler on one node; "
                "raise tensor_parallel_size or add workers"
            )
    if disaggregated and (problem := handoff_problem(options)):
        raise UnsupportedError(f"{problem}, or serve with --prefill 0")
    check_speculation(speculation(options))
    backend = options.get("distributed_executor_backend")
    if isinstance(backend, str) and backend not in ("uni", "mp"):
        raise UnsupportedError(f"vLLM's option distributed_executor_backend is {backend!r}; use uni or mp")


def handoff_problem(options: Mapping[str, Any]) -> str | None:
    """Why Baton could not read a cache with these options, and what to change."""
    for name, value in options.items():
        if name in _NOT_HANDED_OFF and value:
            return f"vLLM's option {name} is refused, since {_NOT_HANDED_OFF[name]}; remove it"
        if name in _OTHER_PARALLELISM and value != 1:
            return (
                f"vLLM's option {name} must be 1, since a handoff is between tensor-parallel ranks; "
                "raise tensor_parallel_size instead"
            )
    return None


def speculation(options: Mapping[str, Any]) -> dict[str, Any]:
    """`speculative_config`, also if it is JSON text as on vLLM's command line, with its shorthands."""
    given: Any = options.get("speculative_config") or {}
    with suppress(TypeError, ValueError):
        given = json.loads(given)
    if not isinstance(given, Mapping):
        raise UnsupportedError(f"vLLM's option speculative_config is {given!r}; give a JSON object")
    merged = {str(name).replace("-", "_"): value for name, value in given.items()}
    for shorthand, name in _SPECULATION_SHORTHANDS.items():
        if (value := options.get(shorthand)) is not None and merged.setdefault(name, value) != value:
            raise UnsupportedError(f"vLLM's option {shorthand} contradicts speculative_config; remove one")
    return merged


def with_speculation(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with all of theirs about speculation as one `speculative_config`, which vLLM may change."""
    others = {name: value for name, value in options.items() if name not in _SPECULATION_SHORTHANDS}
    return others | {"speculative_config": speculation(options) or None}


def check_speculation(settings: Mapping[str, Any]) -> None:
    if (method := settings.get("rejection_sample_method")) in ("synthetic", "fly"):
        raise UnsupportedError(
            f"speculative_config's rejection_sample_method {method} is refused, "
            "since it accepts tokens that the model would not give; remove it"
        )
    if settings.get("method") == "extract_hidden_states":
        raise UnsupportedError(
            "speculative_config's method extract_hidden_states is refused, "
            "since it needs a KV connector of its own; use vLLM alone"
        )


def cached_drafter(options: Mapping[str, Any]) -> str | None:
    """The drafter's name, if it has a cache, which is then part of the pages."""
    settings = speculation(options)
    if not settings or any(settings.get(key) in _CACHELESS_DRAFTERS for key in ("method", "model")):
        return None
    return str(settings.get("model") or settings.get("method") or "the checkpoint's")


def tensor_parallel_size(options: Mapping[str, Any]) -> int:
    size: int = options.get("tensor_parallel_size", 1)
    return size


def tensor_parallel_groups(options: Mapping[str, Any]) -> int:
    """How many a worker has. Decode context parallelism adds none. A bad value is left to `check_options`."""
    sizes = options.get("pipeline_parallel_size"), options.get("prefill_context_parallel_size")
    return math.prod(size for size in sizes if type(size) is int and size > 0)


def worker_ranks(options: Mapping[str, Any]) -> int:
    return tensor_parallel_size(options) * tensor_parallel_groups(options)


def version_warning(version: str) -> str | None:
    if ".".join(version.split(".")[:2]) in SUPPORTED_VERSIONS:
        return None
    return f"vLLM {version} is untested with Baton, which supports {' and '.join(SUPPORTED_VERSIONS)}"
