"""As SGLANG_EXTERNAL_MODEL_PACKAGE, this lets SGLang's own EAGLE run on a CPU, with chains of drafts.

It supplies attention and the few index kernels that SGLang's wheel has only for GPUs.
"""

import json

import torch
from safetensors.torch import load_file, save_file

_FIRST_NORM, _LAST_NORM = "model.layers.0.input_layernorm.weight", "model.norm.weight"


def write_drafter(model, path):
    """The model's own layers, which see little of its hidden state. So its drafts are often right.

    EAGLE lacks the first and the last norm, so this changes the model until neither matters.
    """
    weights = load_file(model / "model.safetensors")
    embeddings = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = embeddings / embeddings.square().mean(1, keepdim=True).sqrt()
    width = embeddings.shape[1]
    weights |= {name: torch.ones(width) for name in (_FIRST_NORM, _LAST_NORM)}
    save_file(weights, model / "changed", {"format": "pt"})
    (model / "changed").replace(model / "model.safetensors")
    layers = {
        name.removeprefix("model."): tensor
        for name, tensor in weights.items()
        if ".layers." in name and name != _FIRST_NORM
    }
    mix = torch.cat([torch.eye(width), 0.02 * torch.eye(width)], dim=1)
    save_file(layers | {"fc.weight": mix, "fc.bias": torch.zeros(width)}, path / "model.safetensors")
    config = json.loads((model / "config.json").read_text()) | {"architectures": ["LlamaForCausalLMEagle"]}
    (path / "config.json").write_text(json.dumps(config))
    return path
