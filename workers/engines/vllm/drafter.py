"""Speculative decoding at the start: what is refused, and what the drafter adds to the pages' identity."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workers.api.vllm_options import UnsupportedError, check_speculation, speculation
from workers.checkpoint.files import Checkpoint, locate, require_protected_code

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


def check_drafter_files(options: Mapping[str, Any]) -> None:
    """Before vLLM opens them. A drafter's folder is held to the rules for the model's."""
    model = speculation(options).get("model")
    if isinstance(model, str) and Path(model).is_dir():
        checkpoint = locate(model, weights=False)
        if options.get("trust_remote_code"):
            require_protected_code(checkpoint)


def check_drafter(vllm_config: Any) -> None:
    """vLLM's own reading of the options decides, since a checkpoint can bring a drafter with it."""
    if not vllm_config.speculative_config:
        return
    check_speculation(vars(vllm_config.speculative_config))
    seals_pages = vllm_config.kv_transfer_config.kv_connector != "OpaqueConnector"
    if seals_pages and vllm_config.num_prefill_lookahead_tokens > 1:
        raise UnsupportedError(
            "a drafter with several MTP layers rewrites pages that Baton has sealed; "
            "set num_speculative_tokens to 1, or serve with --prefill 0 and enable_prefix_caching false"
        )


def drafter_identity(
    vllm_config: Any, checkpoint: Checkpoint, digest: Callable[[Sequence[Path]], str]
) -> dict[str, str]:
    """Once vLLM has loaded it. Empty for a drafter without a cache, whose worker can use anyone's pages."""
    # With `prefill_context_kv_only`, a drafter fills its cache but drafts nothing.
    if not (vllm_config.num_lookahead_tokens or vllm_config.num_prefill_lookahead_tokens):
        return {}
    method, model = vllm_config.speculative_config.method, vllm_config.speculative_config.draft_model_config
    identity = {"drafter": method, "drafter.quantization": str(model.quantization)}
    if (folder := _folder(model)) != checkpoint.path:
        weights = sorted(file for file in folder.iterdir() if file.suffix in _WEIGHT_SUFFIXES)
        identity["drafter.files"] = digest([*folder.glob("config.json"), *weights])
    return identity


def _folder(model: Any) -> Path:
    from huggingface_hub import hf_hub_download

    if Path(model.model).is_dir():
        return Path(model.model)
    config = hf_hub_download(model.model, "config.json", revision=model.revision, local_files_only=True)
    return Path(config).parent
