"""Writes a tiny model with MLA that vLLM runs on a CPU."""

import json

from safetensors.torch import load_file, save_file

from workers.checkpoint.tiny_model import write_tiny_model


def write_mla(path, **overrides):
    """A dense DeepSeek-V3, with the one size of latent that vLLM's CPU kernel takes."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
    write_tiny_model("v32", path, first_k_dense_replace=3, max_position_embeddings=1024, **sizes, **overrides)
    config = {k: v for k, v in json.loads((path / "config.json").read_text()).items() if "index" not in k}
    config |= {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    (path / "config.json").write_text(json.dumps(config))
    weights = {k: v.clone() for k, v in load_file(path / "model.safetensors").items() if "index" not in k}
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    return path
