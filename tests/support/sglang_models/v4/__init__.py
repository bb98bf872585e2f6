"""As SGLANG_EXTERNAL_MODEL_PACKAGE, this replaces the forward pass of DeepSeek V4 and keeps its pools.

A step first checks every byte that attention could read, in the model's pools and in a drafter's. It then
writes bytes that depend on the buffer and on the tokens so far. Its token follows from those tokens alone,
or is `WRONG` if a byte was.
"""

import json

import numpy as np
import torch
from safetensors.torch import save_file

WRONG, VOCABULARY = 1, 512
CROWDING = 500
"""The pool has no room to decode two prompts that start with this token."""
# What shapes the pools is Flash's; the rest is small.
FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def write_flash(path):
    (path / "config.json").write_text(json.dumps(FLASH))
    save_file({"unused": torch.zeros(1)}, path / "model.safetensors")
    return path


def prefix_keys(tokens):
    """For each position, a number that depends on all tokens up to it."""
    places = np.arange(1, len(tokens) + 1, dtype=np.uint32) ** 2 * np.uint32(0x9E3779B1) | np.uint32(1)
    return np.cumsum((np.array(tokens, dtype=np.uint32) + np.uint32(1)) * places, dtype=np.uint32)


def next_token(tokens):
    return 3 + int(prefix_keys(tokens)[-1] >> 8) % (VOCABULARY - 3)


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]
