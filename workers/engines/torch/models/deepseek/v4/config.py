"""V4's config and weight names, as DeepSeek spells them and as transformers does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from workers.checkpoint.files import CheckpointError
from workers.engines.torch.layers.rope import Rope, rope_parameters
from workers.engines.torch.models.deepseek.checkpoint import SharedConfig, check_size, count

WINDOW = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"

_KINDS = {0: WINDOW, 4: SPARSE, 128: HEAVY}

# To the names that `save_pretrained` writes by default; most come from `save_original_format=False`.
RENAMES = [
    (r"^embed\.", "embed_tokens."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.", ".attn."),
    (r"\.compressor\.indexer\.scorer\.", ".indexer."),
    (r"\.compressor\.indexer\.q_b_proj\.", ".indexer.wq_b."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.(q_a|q_b|o_a|o_b|kv)_proj\.", r".w\1."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.kv_norm\.", ".norm."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.position_bias$", ".ape"),
    (r"\.mlp\.", ".ffn."),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
]


@dataclass(frozen=True)
class V4Config(SharedConfig):
    num_hidden_layers: int = 43
    layer_types: Sequence[str] = ()
    compress_rate_csa: int = 4
    compress_rate_hca: int = 128
    sliding_window: int = 128
    num_attention_heads: int = 64
    head_dim: int = 512
    q_lora_rank: int = 1024
    o_groups: int = 8
    index_topk: int = 512
    hc_mult: int = 4
    hc_sinkhorn_iters: int = count(20)
    hc_eps: float = 1e-6
    num_hash_layers: int = count(3)
    num_experts_per_tok: int = 6
    scoring_func: str = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        rates = config.get("compress_rates") or {}
        for kind, rate in rates.items():
            check_size(f"compress_rates.{kind}", rate)
        spelled = {"compress_rate_csa": rates.get(SPARSE), "compress_rate_hca": rates.get(HEAVY)}
        read = super().read({**spelled, **config})
        layers = read.num_hidden_layers
        kinds = read.layer_types or [_KINDS.get(ratio, "") for ratio in config.get("compress_ratios") or ()]
        kinds = kinds[:layers] or [SPARSE if n > 1 and n % 2 else HEAVY for n in range(layers)]
        if any(kind not in _KINDS.values() for kind in kinds):
            raise CheckpointError(
                f"config.json must give each of its {layers} layers one of the layer_types "
                f"{list(_KINDS.values())} or compress_ratios {list(_KINDS)}"
            )
        # V4 has one shared expert whatever the config says.
        return replace(read, layer_types=kinds, n_shared_experts=1)

    def is_hashed(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "hash_moe"
        return layer < self.num_hash_layers


def ropes(config: Mapping[str, Any], head_dim: int, device: torch.device) -> tuple[Rope, Rope]:
    """RoPE for the layers that have only a window, and for the others, which alone are scaled."""
    given = rope_parameters(config)
    share = config.get("partial_rotary_factor")
    if share is None:
        share = config["qk_rope_head_dim"] / head_dim if config.get("qk_rope_head_dim") else 1 / 8
    if "main" in given and "compress" in given:
        plain, scaled = (
            rope_parameters({**config, "rope_scaling": given[key]}) for key in ("main", "compress")
        )
    else:
        plain = {"rope_theta": config.get("rope_theta") or 10000.0}
        scaled = {
            "attention_factor": 1.0,
            **given,
            "rope_theta": config.get("compress_rope_theta") or 160000.0,
        }
    first, second = (
        Rope(p, int(head_dim * p.get("partial_rotary_factor", share)), device) for p in (plain, scaled)
    )
    return first, second
