"""The options by which vLLM makes another model of the same checkpoint, whose pages must not be mixed."""

from typing import Any


def variant_identity(vllm_config: Any) -> dict[str, str]:
    """Empty for the model as its files describe it."""
    model, changes = vllm_config.model_config, []
    # These factors turn every key, also those of a short prompt.
    if _takes_long_factors(model):
        changes.append("LongRoPE's long factors, for its max_length")
    if vllm_config.load_config.load_format == "dummy":
        changes.append("dummy weights")
    if model.hf_config_path not in (None, model.model):
        changes.append(f"the config in {model.hf_config_path}")
    if model.quantization_config:
        changes.append(f"quantised as {model.quantization_config}")
    if layers := vllm_config.cache_config.kv_cache_dtype_skip_layers:
        changes.append(f"an unquantised cache in layers {', '.join(sorted(map(str, layers)))}")
    return {"variant": " and ".join(changes)} if changes else {}


def _takes_long_factors(model: Any) -> bool:
    given = getattr(model.hf_text_config, "rope_parameters", None) or {}
    # Each type of layer may have its own.
    return any(
        rope.get("rope_type") == "longrope" and model.max_model_len > rope["original_max_position_embeddings"]
        for rope in (given, *given.values())
        if isinstance(rope, dict)
    )
