"""SGLang's arguments: Baton's defaults, then the pool's options, then what Baton depends on."""

import difflib
import json
import logging
import secrets
from typing import Any, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError
from sglang import __version__
from sglang.srt.server_args import ServerArgs

from workers.api.config import EngineConfig
from workers.api.sglang_options import version_warning
from workers.api.vllm_options import UnsupportedError
from workers.checkpoint.files import Checkpoint

log = logging.getLogger(__name__)

_NO_HANDOFF = ("STANDALONE", "UNO")
"""SGLang starts with these, but gives their drafters nothing to begin with on a decode server."""
_CPU_CACHE_TOKENS = 16384
_GPU_PAGE_TOKENS = 64
"""Its default of one token to a page would make each token a read of its own in every layer."""


def server_arguments(config: EngineConfig, checkpoint: Checkpoint, on_cpu: bool) -> Any:
    if warning := version_warning(__version__):
        log.warning(warning)
    known = list(ServerArgs.__struct_fields__)
    for name in config.sglang_options.keys() - known:
        hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1))
        raise UnsupportedError(f"SGLang {__version__} has no option {name}{hint}")
    options: dict[str, Any] = {
        "dtype": config.dtype,
        "max_total_tokens": config.cache_tokens,
        "page_size": _GPU_PAGE_TOKENS,
        "enable_deterministic_inference": bool(config.deterministic),
        # --start-seconds and --hang-seconds limit steps.
        "watchdog_timeout": 86400,
        "log_level": "warning",
        # It is for requests that have none. With one seed for all, workers would repeat each other's draws.
        "random_seed": secrets.randbits(30),
    }
    if config.sglang_options.get("schedule_policy", "fcfs") == "fcfs":
        # A client must not preempt another's answer. With a prefill pool, SGLang preempts none by priority.
        options |= {
            "enable_priority_scheduling": True,
            "disable_priority_preemption": not config.disaggregated,
        }
    if on_cpu:
        options |= _cpu_defaults(config, checkpoint)
    kinds = get_type_hints(ServerArgs)
    options |= {name: _unquoted(name, value, kinds[name]) for name, value in config.sglang_options.items()}
    given = options.get("json_model_override_args") or {}
    overrides = checkpoint.context_override | (json.loads(given) if isinstance(given, str) else given)
    options |= {
        "model_path": str(checkpoint.path),
        "context_length": config.max_length,
        "json_model_override_args": json.dumps(overrides),
        "skip_tokenizer_init": True,
        "stream_interval": 1,
        "schedule_low_priority_values_first": True,
        # The plug-in waits for the worker instead.
        "sleep_on_idle": False,
    }
    if config.disaggregated:
        if (algorithm := str(options.get("speculative_algorithm")).upper()) in _NO_HANDOFF:
            raise UnsupportedError(
                f"SGLang cannot start {algorithm} drafts from a handoff; choose another, or use --prefill 0"
            )
        # SGLang takes only its own names. The plug-in answers to this one, which every model allows.
        options |= {"disaggregation_mode": config.role, "disaggregation_transfer_backend": "nixl"}
        options["disaggregation_decode_first_token_stream"] = "admission"
    return ServerArgs(**options)


def _unquoted(name: str, value: Any, kind: Any) -> Any:
    """`ServerArgs` checks no types, so it would take the text "false" for true."""
    if not isinstance(value, str) or not set(get_args(kind) or [kind]) <= {bool, int, float, type(None)}:
        return value
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UnsupportedError(f"SGLang's option {name} is {value!r}: {error.errors()[0]['msg']}") from None


def _cpu_defaults(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    if config.deterministic:
        raise UnsupportedError("SGLang has batch-invariant kernels only for GPUs; drop --deterministic")
    context = config.max_length or checkpoint.max_length
    return {
        "device": "cpu",
        "attention_backend": "torch_native",
        "dtype": "float32" if config.dtype == "auto" else config.dtype,
        "disable_overlap_schedule": True,
        "disaggregation_decode_retraction_backup": "cpu_tensor",
        # By default each worker would take most of the memory.
        "max_total_tokens": config.cache_tokens
        or max(_CPU_CACHE_TOKENS, min(2 * context, 4 * _CPU_CACHE_TOKENS)),
        "page_size": config.page_tokens,
        "chunked_prefill_size": -(-config.chunk_tokens // config.page_tokens) * config.page_tokens,
        "max_running_requests": config.max_sequences,
    }
