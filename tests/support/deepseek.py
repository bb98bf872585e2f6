"""Tiny DeepSeek models that differ in everything that shapes their state, and the lengths that test it."""

import json

import torch

from workers.checkpoint.tiny_model import write_tiny_model
from workers.engines.torch.models import model_class
from workers.engines.torch.options import ModelOptions

WINDOW, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 16.0, "original_max_position_embeddings": 4096}

VARIANTS = {
    "v4": {},
    # A window wider than a block of keys, a top-k that is not a multiple of one, and scaled RoPE.
    "v4-reordered": {
        "layer_types": [HEAVY, SPARSE, WINDOW],
        "mlp_layer_types": ["moe", "hash_moe", "moe"],
        "sliding_window": 70,
        "index_topk": 67,
        "num_attention_heads": 6,
        "o_groups": 3,
        "rope_parameters": _YARN,
        "swiglu_limit": 0.5,
        "tie_word_embeddings": True,
    },
    "v4-odd-ratios": {
        "layer_types": [SPARSE, HEAVY],
        "compress_rates": {SPARSE: 3, HEAVY: 2},
        "sliding_window": 5,
        "index_topk": 3,
        "index_n_heads": 2,  # many scores tie at 0
        "hc_mult": 3,
        "hc_sinkhorn_iters": 4,
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "scoring_func": "sigmoid",
    },
    "v4-no-indexer": {
        "layer_types": [HEAVY, HEAVY],
        "sliding_window": 33,
        "num_attention_heads": 1,
        "o_groups": 1,
    },
    "v4-window-only": {"layer_types": [WINDOW, WINDOW], "sliding_window": 17},
    "v32": {},
    "v32-grouped": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "num_attention_heads": 3,
        "v_head_dim": 24,
        "index_topk": 70,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        "tie_word_embeddings": True,
    },
    "v32-ties": {
        "num_hidden_layers": 2,
        "index_n_heads": 2,
        "index_topk": 5,
        "norm_topk_prob": False,
        "rms_norm_eps": 1e-2,
    },
}


def write_variant(name, folder, **overrides):
    return write_tiny_model(name.split("-")[0], folder, **VARIANTS[name] | overrides)


def read_config(folder):
    return json.loads((folder / "config.json").read_bytes())


def boundary_lengths(folder, *, page_tokens=16, chunk_tokens=64):
    """Prompt lengths from 1 to well past top-k, around every window, ratio, page and chunk boundary.

    A handoff moves all but the last prompt token, so each boundary is also crossed one token later.
    """
    config = read_config(folder)
    options = ModelOptions(torch.float32, torch.device("cpu"), page_tokens)
    layout = model_class(config["model_type"]).layout(config, options)
    edges = {1, chunk_tokens, layout.resume_tokens, 2 * layout.resume_tokens}
    for plane in layout.planes:
        edges |= {plane.page_tokens, plane.ratio, plane.ratio + (plane.lookback or 0)}
        if plane.name == "index_k":
            choosy = (config["index_topk"] + 1) * plane.ratio
            edges |= {choosy, choosy + max(choosy // 2, 64)}
    return sorted({edge + offset for edge in edges for offset in (-1, 0, 1, 2)} - {0})
