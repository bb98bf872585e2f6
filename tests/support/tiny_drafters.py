"""A tiny Llama with drafters that are right about half of the time, and only if they have the prompt's cache.

The model's first layer does most of its work, and each drafter is that layer alone.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_llama import write_tiny_llama
from tests.support.tiny_mla import write_mla

DRAFTS = 3
_FIRST = "model.layers.0."


def write_drafters(folder, *, repetitive=False):
    """Returns the model's folder, and a `speculative_config` for each method. N-grams need repetition."""
    folder = Path(folder)
    model = write_tiny_llama(folder / "model", architectures=["LlamaForCausalLM"], head_dim=32)
    config, tensors = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors")
    # EAGLE has no norm before its layer or after it.
    embedding = tensors["model.embed_tokens.weight"]
    embedding /= embedding.square().mean(1, keepdim=True).sqrt()
    for norm in (f"{_FIRST}input_layernorm", "model.norm"):
        tensors[f"{norm}.weight"].fill_(1)
    for part in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.1.{part}.weight"] *= 0.1
    if repetitive:
        tensors[f"{_FIRST}self_attn.o_proj.weight"] *= 0.1
        tensors["lm_head.weight"][24:] *= 0.3
    _write(model, config, tensors)

    config |= {"num_hidden_layers": 1}
    _write(folder / "draft", config, {name: t for name, t in tensors.items() if ".layers.1." not in name})
    head = {
        name.removeprefix("model."): tensor
        for name, tensor in tensors.items()
        if name.startswith(_FIRST) and "input_layernorm" not in name
    }
    # Its input is the next token's embedding, and a little of the model's state.
    identity = torch.eye(config["hidden_size"])
    _write(folder / "eagle", config, head | {"fc.weight": torch.cat([identity, identity * 0.002], 1)})
    methods = {
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "draft_model": {"model": str(folder / "draft")},
        "eagle": {"model": str(folder / "eagle")},
    }
    return model, {
        name: {"method": name, "num_speculative_tokens": DRAFTS, **more} for name, more in methods.items()
    }


def write_mtp(folder):
    """The same for a dense DeepSeek-V3, whose checkpoint has its drafter as one more layer."""
    model = write_mla(Path(folder), num_hidden_layers=2)
    config, tensors = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors")
    embedding, identity = tensors["model.embed_tokens.weight"], torch.eye(config["hidden_size"])
    embedding /= embedding.square().mean(1, keepdim=True).sqrt()
    for part in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.1.{part}.weight"] *= 0.1
    # So that the context decides the next token.
    tensors[f"{_FIRST}self_attn.o_proj.weight"] *= 8
    layer = {name.removeprefix(_FIRST): t for name, t in tensors.items() if name.startswith(_FIRST)} | {
        "embed_tokens.weight": embedding,
        "enorm.weight": identity.diag(),
        "hnorm.weight": identity.diag(),
        "eh_proj.weight": torch.cat([identity, identity * 0.002], 1),
        "shared_head.norm.weight": tensors["model.norm.weight"],
        "shared_head.head.weight": tensors["lm_head.weight"],
    }
    tensors |= {f"model.layers.2.{name}": tensor for name, tensor in layer.items()}
    _write(model, config | {"num_nextn_predict_layers": 1}, tensors)
    return model, {"mtp": {"method": "mtp", "num_speculative_tokens": DRAFTS}}


def _write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
