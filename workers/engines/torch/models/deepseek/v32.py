"""DeepSeek V3.2: latent attention over the tokens that a sparse indexer picks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from transfer.pages.layout import Layout, Role
from workers.engines.torch.batch import Batch
from workers.engines.torch.layers.ops import narrowest, sigmoid
from workers.engines.torch.layers.rope import Rope, rope_parameters, yarn_mscale
from workers.engines.torch.models.base import Model
from workers.engines.torch.models.deepseek.arithmetic import (
    attend,
    best,
    fixed_sum,
    rotate_first,
    rotate_last,
)
from workers.engines.torch.models.deepseek.checkpoint import ModuleWeights, SharedConfig, count
from workers.engines.torch.models.deepseek.experts import Experts, Mlp, MlpStyle, normalised
from workers.engines.torch.models.deepseek.indexer import Search
from workers.engines.torch.models.deepseek.pages import ForwardContext, Keys, Paged, Selection, Vectors
from workers.engines.torch.options import ModelOptions

# The norms inside attention do not follow `rms_norm_eps`.
_INNER_EPS = 1e-6
_MLP = MlpStyle(("gate_proj", "up_proj", "down_proj"))


@dataclass(frozen=True)
class V32Config(SharedConfig):
    num_attention_heads: int = 128
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    index_topk: int = 2048
    first_k_dense_replace: int = count(3)
    num_experts_per_tok: int = 8
    n_group: int = 8
    topk_group: int = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] != "sparse"
        return layer < self.first_k_dense_replace

    def vectors(self, options: ModelOptions) -> tuple[Vectors, Vectors]:
        layers = self.num_hidden_layers
        return (
            Vectors("kv", Role.KV, layers, self.kv_lora_rank + self.qk_rope_head_dim, options),
            Vectors("index_k", Role.INDEX_K, layers, self.index_head_dim, options),
        )


class _State:
    """What all layers share during one step."""

    def __init__(self, step: ForwardContext, config: V32Config, rope: Rope) -> None:
        self.kv, self.index = (Paged(vectors, step) for vectors in config.vectors(step.options))
        self.kv_slots, self.index_slots = self.kv.new_slots(), self.index.new_slots()
        self.search = Search(self.index, self.kv, config.index_topk)
        self.angles = rope(step.batch.positions)


class _Indexer:
    def __init__(self, weights: ModuleWeights, config: V32Config, layer: int) -> None:
        self._layer, self._width = layer, config.index_head_dim
        weights.require_shape("wq_b.weight", config.index_n_heads * self._width, config.q_lora_rank)
        self._key, self._query = weights.linear("wk"), weights.linear("wq_b")
        self._gain, self._bias = weights.tensor("k_norm.weight"), weights.tensor("k_norm.bias")
        self._head_weights = weights.in_float32().linear("weights_proj")

    def __call__(self, x: Tensor, query_latent: Tensor, state: _State) -> Selection:
        keys = functional.layer_norm(self._key(x).float(), [self._width], self._gain, self._bias, _INNER_EPS)
        state.index.write(self._layer, state.index_slots, rotate_first(keys, state.angles))
        if not state.search.needed:
            return state.search.everything()
        queries = rotate_first(self._query(query_latent).unflatten(1, (-1, self._width)), state.angles)
        return state.search.top(self._layer, queries, self._head_weights(x.float()))


class _Attention:
    """Queries are carried into the latent space and results out of it, so the cache is never expanded."""

    def __init__(self, weights: ModuleWeights, config: V32Config, layer: int, scale: float) -> None:
        self._config, self._layer, self._scale, self._options = config, layer, scale, weights.options
        self._down = weights.linear("q_a_proj", "kv_a_proj_with_mqa")
        self._query_norm = weights.norm("q_a_layernorm", _INNER_EPS)
        self._latent_norm = weights.norm("kv_a_layernorm", _INNER_EPS)
        self._query, self._out = weights.linear("q_b_proj"), weights.linear("o_proj")
        up = weights["kv_b_proj.weight"].unflatten(0, (config.num_attention_heads, -1))
        self._to_latent = weights.grouped(up[:, : config.qk_nope_head_dim].mT)
        self._to_value = weights.grouped(up[:, config.qk_nope_head_dim :])
        self._indexer = _Indexer(weights.under("indexer."), config, layer)
        self._no_sinks = torch.full([config.num_attention_heads], -torch.inf, device=self._options.device)

    def __call__(self, x: Tensor, state: _State) -> Tensor:
        c = self._config
        query_latent, latent, place = self._down(x).split(
            [c.q_lora_rank, c.kv_lora_rank, c.qk_rope_head_dim], 1
        )
        entries = rotate_last(torch.cat([self._latent_norm(latent), place], 1), state.angles)
        state.kv.write(self._layer, state.kv_slots, entries)

        query_latent = self._query_norm(query_latent)
        heads = self._query(query_latent).unflatten(1, (c.num_attention_heads, -1))
        content, place = heads.split([c.qk_nope_head_dim, c.qk_rope_head_dim], 2)
        queries = rotate_last(torch.cat([self._to_latent(content), place], 2), state.angles) * self._scale
        keys = Keys(state.kv, self._layer, self._indexer(x, query_latent, state))
        mixed = attend(queries, [keys], self._no_sinks, self._options)[..., : c.kv_lora_rank]
        return self._out(self._to_value(mixed.to(x.dtype)).flatten(1))


class _Mixture:
    """Experts are chosen within the best groups; a bias steers the choice but not the shares."""

    def __init__(self, weights: ModuleWeights, config: V32Config) -> None:
        self._config = config
        self._gate = weights.in_float32().linear("gate")
        self._bias = weights.tensor("gate.e_score_correction_bias")
        self._experts = Experts(weights, config, _MLP)

    def __call__(self, x: Tensor) -> Tensor:
        c = self._config
        scores = sigmoid(self._gate(x.float()))
        groups = (scores + self._bias).unflatten(1, (c.n_group, -1))
        if c.topk_group < c.n_group:
            strengths = fixed_sum(groups.topk(2).values, 2)[..., 0]
            closed = torch.ones_like(strengths, dtype=torch.bool).scatter_(
                1, best(strengths, c.topk_group), False
            )
            groups.masked_fill_(closed[..., None], -torch.inf)
        chosen = best(groups.flatten(1), c.num_experts_per_tok)
        shares = scores.gather(1, chosen)
        shares = normalised(shares) if c.norm_topk_prob else shares
        return self._experts(x, chosen, shares * c.routed_scaling_factor)


class _Layer:
    def __init__(self, weights: ModuleWeights, config: V32Config, layer: int, scale: float) -> None:
        self._attention_norm = weights.norm("input_layernorm", config.rms_norm_eps)
        self._attention = _Attention(weights.under("self_attn."), config, layer, scale)
        self._mlp_norm = weights.norm("post_attention_layernorm", config.rms_norm_eps)
        mlp = weights.under("mlp.")
        self._mlp = Mlp(mlp, _MLP) if config.is_dense(layer) else _Mixture(mlp, config)

    def __call__(self, x: Tensor, state: _State) -> Tensor:
        x = x + self._attention(self._attention_norm(x), state)
        return x + self._mlp(self._mlp_norm(x))


def _attention_scale(config: V32Config, rope: Mapping[str, Any]) -> float:
    scale = float((config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5)
    if (rope.get("rope_type") or rope.get("type") or "default") != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_mscale(rope["factor"], rope["mscale_all_dim"]) ** 2
    return scale


class DeepseekV32(Model):
    @staticmethod
    def layout(config: Mapping[str, Any], options: ModelOptions) -> Layout:
        return Layout(tuple(vectors.plane for vectors in V32Config.read(config).vectors(options)))

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], options: ModelOptions):
        self._config = c = V32Config.read(config)
        self._options = options
        rope, model = rope_parameters(config), ModuleWeights.open(weights, options)
        self._rope = Rope(rope, c.qk_rope_head_dim, options.device)
        self._embedding = narrowest(model["embed_tokens.weight"], options)
        scale = _attention_scale(c, rope)
        self._layers = [_Layer(model.under(f"layers.{n}."), c, n, scale) for n in range(c.num_hidden_layers)]
        self._norm, self._head = model.norm("norm", c.rms_norm_eps), model.head("lm_head", c)

    def forward(self, batch: Batch, cache: Mapping[str, Tensor]) -> Tensor:
        state = _State(ForwardContext(batch, cache, self._options), self._config, self._rope)
        x = self._embedding[batch.tokens].float()
        for layer in self._layers:
            x = layer(x, state)
        return self._head(self._norm(x[batch.logit_rows])).float()
