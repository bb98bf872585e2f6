"""Says from a checkpoint's small files whether the torch engine can serve it. Imports no torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workers.checkpoint.files import Checkpoint, CheckpointError, require_weights
from workers.engines.torch.models import ARCHITECTURES

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_servable(checkpoint: Checkpoint, *, memory: float | None = None) -> None:
    """Refuse what the torch engine cannot run, before any weights are fetched.

    `memory` is what a worker has, in bytes; by default this host's.
    """
    if feature := _unsupported(checkpoint):
        raise CheckpointError(f"the torch engine cannot run {checkpoint.name}: {feature}; use --engine vllm")
    check_fits(checkpoint, checkpoint.weight_bytes, host_memory() if memory is None else memory)
    _ = checkpoint.max_length, checkpoint.vocab_size
    if checkpoint.hub_name is None:
        require_weights(checkpoint)


def check_fits(checkpoint: Checkpoint, size: int, memory: float) -> None:
    if size > memory:
        raise CheckpointError(
            f"the weights of {checkpoint.name} take {size / 2**30:.1f} GiB and a worker has "
            f"{memory / 2**30:.1f} GiB; use --engine vllm, which can quantise and shard them"
        )


def host_memory() -> int:
    """The host's memory in bytes, or its container's limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text)) if text.isdigit() else total


def _unsupported(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    if checkpoint.model_type not in ARCHITECTURES:
        return f"its architecture {checkpoint.model_type!r} is not among {', '.join(ARCHITECTURES)}"
    if config.get("quantization_config"):
        return "it is quantised"
    if (config.get("hidden_act") or "silu") not in ("silu", "swish"):
        return f"it has the activation {config['hidden_act']!r}"
    if config.get("use_sliding_window") and config.get("sliding_window"):
        return "it has sliding-window attention"
    if checkpoint.model_type == "granitemoehybrid" and (feature := _beyond_dense_granite(config)):
        return feature
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (kind := rope.get("rope_type") or rope.get("type") or "default") not in _ROPE_TYPES:
        return f"it has the RoPE scaling {kind!r}"
    return None


def _beyond_dense_granite(config: Mapping[str, Any]) -> str | None:
    """A key that is left out has transformers' default: Mamba layers, 8 experts, no positions."""
    if set(config.get("layer_types") or ["mamba"]) - {"attention", "full_attention"}:
        return "it has Mamba layers"
    if config.get("num_local_experts", 8):
        return "it has experts"
    if config.get("position_embedding_type") != "rope":
        return "it has no rotary position embeddings"
    return None
