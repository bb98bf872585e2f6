"""Writes a tiny random Llama, Qwen or Granite, with a byte-level tokenizer and a chat template."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    # The tokenizer has 259 tokens; real models pad theirs too.
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": EOS,
    "dtype": "float32",
}
GRANITE = {
    "model_type": "granite",
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.5,
}
GRANITE_4 = GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 48,
    "position_embedding_type": "rope",
    "tie_word_embeddings": True,
}


def write_tiny_llama(path, *, seed=0, shards=1, tokenizer=True, saved_as=torch.float32, **overrides):
    """`overrides` go into the config, `model_type` among them. Returns the folder."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    config = CONFIG | overrides
    (path / "config.json").write_text(json.dumps(config))
    tensors = _tensors(config, torch.Generator().manual_seed(seed))
    tensors = {name: tensor.to(saved_as) for name, tensor in tensors.items()}
    files = {
        name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file(
            {name: tensors[name] for name in files if files[name] == file}, path / file, {"format": "pt"}
        )
    if shards > 1:
        (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if tokenizer:
        _write_tokenizer(path)
    return path


def _tensors(config, generator):
    hidden, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    matrices = {"model.embed_tokens": (config["vocab_size"], hidden)}
    if not config["tie_word_embeddings"]:
        matrices["lm_head"] = (config["vocab_size"], hidden)
    norms, biased = {"model.norm": hidden}, []
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        attention = {f"{at}.self_attn.{name}_proj": shape for name, shape in shapes.items()}
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        mlp = {f"{at}.mlp.{name}_proj": shape for name, shape in shapes.items()}
        if shared := config.get("shared_intermediate_size"):
            shapes = {"input": (2 * shared, hidden), "output": (hidden, shared)}
            mlp = {f"{at}.shared_mlp.{name}_linear": shape for name, shape in shapes.items()}
        matrices |= attention | mlp
        norms |= {f"{at}.input_layernorm": hidden, f"{at}.post_attention_layernorm": hidden}
        if config["model_type"] == "qwen3":
            norms |= {f"{at}.self_attn.q_norm": dim, f"{at}.self_attn.k_norm": dim}
        biased += list(attention)[
            : 3 if config["model_type"] == "qwen2" else 4 if config.get("attention_bias") else 0
        ]
        biased += mlp if config.get("mlp_bias") else []

    def noise(*shape):
        return torch.randn(shape, generator=generator) * 0.2

    return (
        {f"{name}.weight": noise(*shape) for name, shape in matrices.items()}
        | {f"{name}.weight": 1 + noise(size) for name, size in norms.items()}
        | {f"{name}.bias": noise(matrices[name][0]) for name in biased}
    )


def _write_tokenizer(path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(path / "tokenizer.json"))
    settings = {
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[EOS],
        "chat_template": CHAT_TEMPLATE,
    }
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
