"""Writes a small random DeepSeek checkpoint, named and shaped as transformers would save it."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from workers.checkpoint.files import CheckpointError

Kind = Literal["v4", "v32"]
ConfigJson = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

_SIGNATURE = "baton_tiny_model"
_FILES = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}

_SPECIAL = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]
_ROLES = ["User", "Assistant", "latest_reminder"]
_TASKS = ["action", "query", "authority", "domain", "title", "read_url"]
_MARKERS = ["<think>", "</think>", "｜DSML｜", *(f"<｜{name}｜>" for name in _ROLES + _TASKS)]

_COMMON: ConfigJson = {
    _SIGNATURE: True,
    "dtype": "float32",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "vocab_size": 512,
    "max_position_embeddings": 65536,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "q_lora_rank": 32,
    "index_n_heads": 16,
    "index_head_dim": 16,
}
_CSA, _HCA = "compressed_sparse_attention", "heavily_compressed_attention"
_CONFIGS: dict[Kind, ConfigJson] = {
    "v4": {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "layer_types": ["sliding_attention", _CSA, _HCA, _CSA],
        "compress_rates": {_CSA: 4, _HCA: 128},
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "sliding_window": 16,
        "index_topk": 8,
        "o_groups": 2,
        "o_lora_rank": 16,
        "hc_mult": 4,
        "num_nextn_predict_layers": 0,
    },
    "v32": {
        "model_type": "deepseek_v32",
        "architectures": ["DeepseekV32ForCausalLM"],
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "intermediate_size": 128,
        "n_group": 1,
        "topk_group": 1,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "index_topk": 16,
    },
}


def write_tiny_model(kind: Kind, path: Path, *, seed: int = 0, **config_overrides: Any) -> Path:
    """Write config, weights and tokenizer to `path`, which must be new, empty or an earlier tiny model."""
    _refuse_to_overwrite(path)
    config = _COMMON | _CONFIGS[kind] | config_overrides
    if kind == "v4":
        layers = config.setdefault("num_hidden_layers", len(config["layer_types"]))
        config.setdefault("mlp_layer_types", ["hash_moe"] + ["moe"] * (layers - 1))
    else:
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
    generator = torch.Generator().manual_seed(seed)
    shapes = _v4_shapes(config) if kind == "v4" else _v32_shapes(config)
    weights = {name: _random(name, shape, config, generator) for name, shape in shapes}

    path.mkdir(parents=True, exist_ok=True)
    _write_json(path / "config.json", config)
    save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
    _tokenizer(config["vocab_size"]).save(str(path / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": _SPECIAL[0],
        "eos_token": _SPECIAL[1],
        "model_max_length": config["max_position_embeddings"],
    }
    _write_json(path / "tokenizer_config.json", tokenizer_config)
    return path


def _refuse_to_overwrite(path: Path) -> None:
    names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    ours = "config.json" in names and _SIGNATURE.encode() in (path / "config.json").read_bytes()
    if names and not (ours and names <= _FILES):
        raise CheckpointError(f"{path} holds something other than a tiny model; name a new or empty folder")


def _write_json(path: Path, value: ConfigJson) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _tokenizer(size: int) -> Tokenizer:
    """Every byte, then pairs of common letters, then the markers, flagged as DeepSeek flags them."""
    tokens = _SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = size - len(tokens) - len(_MARKERS)
    if spare < 0:
        raise CheckpointError(f"a tiny model's vocab_size must be at least {size - spare}, not {size}")
    letters = "Ġetaoinsrhldcumfpgwybvkxjqz"  # Ġ is the space
    pairs = itertools.product(letters, letters[1:])
    merges = sorted(pairs, key=lambda pair: sum(map(letters.index, pair)))[:spare]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, special=False, normalized=True) for marker in _MARKERS])
    return tokenizer


def _random(
    name: str, shape: tuple[int, ...], config: ConfigJson, generator: torch.Generator
) -> torch.Tensor:
    if name.endswith("tid2eid"):
        order = torch.rand(shape[0], config["n_routed_experts"], generator=generator).argsort()
        return order[:, : shape[1]].contiguous()
    # Gains and biases are random too: at exactly 1 or 0, code that ignored them would pass for right.
    mean = 1.0 if name.endswith(("norm.weight", "_scale")) else 0.0
    weight = torch.normal(mean, config["initializer_range"], shape, generator=generator)
    return weight.to(getattr(torch, config["dtype"]))


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return ((prefix + name, shape) for name, shape in shapes)


def _ends(c: ConfigJson, head: str) -> Shapes:
    yield "model.embed_tokens.weight", (c["vocab_size"], c["hidden_size"])
    yield "model.norm.weight", (c["hidden_size"],)
    if not c["tie_word_embeddings"]:
        yield head, (c["vocab_size"], c["hidden_size"])


def _mlp(names: tuple[str, str, str], hidden: int, width: int) -> Shapes:
    for name, shape in zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
        yield f"{name}.weight", shape


def _experts(c: ConfigJson, names: tuple[str, str, str], shared: int) -> Shapes:
    hidden, width = c["hidden_size"], c["moe_intermediate_size"]
    yield "gate.weight", (c["n_routed_experts"], hidden)
    for expert in range(c["n_routed_experts"]):
        yield from _under(f"experts.{expert}.", _mlp(names, hidden, width))
    yield from _under("shared_experts.", _mlp(names, hidden, shared * width))


def _v32_shapes(c: ConfigJson) -> Shapes:
    yield from _ends(c, "lm_head.weight")
    hidden, names = c["hidden_size"], ("gate_proj", "up_proj", "down_proj")
    for layer in range(c["num_hidden_layers"]):
        at = f"model.layers.{layer}."
        yield at + "input_layernorm.weight", (hidden,)
        yield at + "post_attention_layernorm.weight", (hidden,)
        yield from _under(at + "self_attn.", _v32_attention(c))
        if layer < c["first_k_dense_replace"]:
            yield from _under(at + "mlp.", _mlp(names, hidden, c["intermediate_size"]))
        else:
            yield from _under(at + "mlp.", _experts(c, names, c["n_shared_experts"]))
            yield at + "mlp.gate.e_score_correction_bias", (c["n_routed_experts"],)


def _v32_attention(c: ConfigJson) -> Shapes:
    hidden, heads, rank, latent = (
        c["hidden_size"],
        c["num_attention_heads"],
        c["q_lora_rank"],
        c["kv_lora_rank"],
    )
    yield "q_a_proj.weight", (rank, hidden)
    yield "q_a_layernorm.weight", (rank,)
    yield "q_b_proj.weight", (heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]), rank)
    yield "kv_a_proj_with_mqa.weight", (latent + c["qk_rope_head_dim"], hidden)
    yield "kv_a_layernorm.weight", (latent,)
    yield "kv_b_proj.weight", (heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), latent)
    yield "o_proj.weight", (hidden, heads * c["v_head_dim"])
    yield "indexer.wq_b.weight", (c["index_n_heads"] * c["index_head_dim"], rank)
    yield "indexer.wk.weight", (c["index_head_dim"], hidden)
    yield "indexer.k_norm.weight", (c["index_head_dim"],)
    yield "indexer.k_norm.bias", (c["index_head_dim"],)
    yield "indexer.weights_proj.weight", (c["index_n_heads"], hidden)


def _v4_shapes(c: ConfigJson) -> Shapes:
    yield from _ends(c, "head.weight")
    hidden, streams = c["hidden_size"], c["hc_mult"]
    yield from _under("model.hc_head.hc_", _hyper(c, streams, 1))
    for layer, (attention, mlp) in enumerate(zip(c["layer_types"], c["mlp_layer_types"], strict=True)):
        at = f"model.layers.{layer}."
        for block in ("attn", "ffn"):
            yield f"{at}{block}_norm.weight", (hidden,)
            yield from _under(f"{at}hc_{block}_", _hyper(c, (2 + streams) * streams, 3))
        yield from _under(at + "attn.", _v4_attention(c, attention))
        yield from _under(at + "ffn.", _experts(c, ("w1", "w3", "w2"), 1))
        if mlp == "hash_moe":
            yield at + "ffn.gate.tid2eid", (c["vocab_size"], c["num_experts_per_tok"])
        else:
            yield at + "ffn.gate.bias", (c["n_routed_experts"],)


def _hyper(c: ConfigJson, gates: int, scales: int) -> Shapes:
    yield "fn", (gates, c["hc_mult"] * c["hidden_size"])
    yield "base", (gates,)
    yield "scale", (scales,)


def _v4_attention(c: ConfigJson, kind: str) -> Shapes:
    hidden, heads, rank, width = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"], c["head_dim"]
    yield "wq_a.weight", (rank, hidden)
    yield "q_norm.weight", (rank,)
    yield "wq_b.weight", (heads * width, rank)
    yield "wkv.weight", (width, hidden)
    yield "norm.weight", (width,)
    yield "attn_sink", (heads,)
    yield "wo_a.weight", (c["o_groups"] * c["o_lora_rank"], heads * width // c["o_groups"])
    yield "wo_b.weight", (hidden, c["o_groups"] * c["o_lora_rank"])
    if kind != "sliding_attention":
        yield from _under("compressor.", _compressor(c, kind, width))
    if kind == _CSA:
        yield from _under("indexer.compressor.", _compressor(c, kind, c["index_head_dim"]))
        yield "indexer.wq_b.weight", (c["index_n_heads"] * c["index_head_dim"], rank)
        yield "indexer.weights_proj.weight", (c["index_n_heads"], hidden)


def _compressor(c: ConfigJson, kind: str, width: int) -> Shapes:
    projected = 2 * width if kind == _CSA else width
    yield "wkv.weight", (projected, c["hidden_size"])
    yield "wgate.weight", (projected, c["hidden_size"])
    yield "ape", (c["compress_rates"][kind], projected)
    yield "norm.weight", (width,)
