"""As SGLANG_EXTERNAL_MODEL_PACKAGE, this replaces the forward pass of DeepSeek V4 and keeps its pools.

A step first checks every byte that attention could read, in the model's pools and in a drafter's. It then
writes bytes that depend on the buffer and on the tokens so far. Its token follows from those tokens alone,
or is `WRONG` if a byte was.
"""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.flash import CACHE_SHAPE, VOCABULARY

WRONG = 1
CROWDING = 500
"""The pool has no room to decode two prompts that start with this token."""
FLASH = CACHE_SHAPE | {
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
