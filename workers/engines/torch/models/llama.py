"""Llama and its kin: SmolLM2, Qwen2 (biases) and Qwen3 (normalised queries and keys)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transfer.pages.layout import Layout, Plane, Role
from workers.engines.torch.batch import Batch
from workers.engines.torch.kernels.decoder import Decoder, LayerWeights, Places
from workers.engines.torch.layers.attention import AttentionShape, PagedAttention
from workers.engines.torch.layers.ops import Linear, narrowest, rms_norm
from workers.engines.torch.layers.rope import Rope, rope_parameters
from workers.engines.torch.models.base import Model
from workers.engines.torch.options import ModelOptions

_PLANE = "kv"


class Multipliers(NamedTuple):
    attention: float
    embedding: float = 1.0
    residual: float = 1.0
    """Of what each block adds to the residual stream."""
    logits: float = 1.0


def _times(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x.mul_(multiplier)


def _shape(config: Mapping[str, Any], options: ModelOptions) -> AttentionShape:
    heads = config["num_attention_heads"]
    return AttentionShape(
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        dim=config.get("head_dim") or config["hidden_size"] // heads,
        page_tokens=options.page_tokens,
    )


def _fused(weights: Mapping[str, Tensor], names: list[str], options: ModelOptions) -> Linear:
    """Projections of one input, as one product."""
    has_bias = f"{names[0]}.bias" in weights
    bias = torch.cat([weights[f"{name}.bias"] for name in names]) if has_bias else None
    return Linear(torch.cat([weights[f"{name}.weight"] for name in names]), bias, options)


class _Layer:
    def __init__(
        self,
        index: int,
        shape: AttentionShape,
        eps: float,
        residual: float,
        weights: Mapping[str, Tensor],
        options: ModelOptions,
    ) -> None:
        self._index, self._shape, self._eps, self._residual = index, shape, eps, residual
        at = f"model.layers.{index}"

        def scale(name: str) -> Tensor:
            rounded = weights[f"{at}.{name}.weight"].to(options.device, options.dtype)
            return rounded.float() if options.kernels else rounded

        self._attention_norm, self._mlp_norm = scale("input_layernorm"), scale("post_attention_layernorm")
        self._qkv = _fused(weights, [f"{at}.self_attn.{part}_proj" for part in "qkv"], options)
        self._out = _fused(weights, [f"{at}.self_attn.o_proj"], options)
        self._gate, self._up, self._down = (
            _fused(weights, [f"{at}.mlp.{part}_proj"], options) for part in ("gate", "up", "down")
        )
        self._head_norm = None
        if f"{at}.self_attn.q_norm.weight" in weights:
            queries, keys = scale("self_attn.q_norm"), scale("self_attn.k_norm")
            self._head_norm = torch.cat([queries.expand(shape.heads, -1), keys.expand(shape.kv_heads, -1)])

    def for_kernels(self) -> LayerWeights:
        linears = self._qkv, self._out, self._gate, self._up, self._down
        matrices = (linear.matrix for linear in linears if linear.matrix)
        return LayerWeights(self._attention_norm, self._mlp_norm, self._head_norm, *matrices)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, attention: PagedAttention) -> Tensor:
        shape = self._shape
        heads = self._qkv(rms_norm(x, self._attention_norm, self._eps)).view(x.shape[0], -1, shape.dim)
        rotary = heads[:, : shape.heads + shape.kv_heads]
        if self._head_norm is not None:
            rotary.copy_(rms_norm(rotary, self._head_norm, self._eps))
        turned = rotary.roll(shape.dim // 2, dims=-1).mul_(sin)
        rotary.mul_(cos).add_(turned)
        return attention(self._index, heads)

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x = _times(self._out(attended), self._residual).add_(x)
        normed = rms_norm(x, self._mlp_norm, self._eps)
        mixed = self._down(self._gate(normed, activate=True).mul_(self._up(normed)))
        return _times(mixed, self._residual).add_(x)


class Llama(Model):
    @staticmethod
    def layout(config: Mapping[str, Any], options: ModelOptions) -> Layout:
        shape = _shape(config, options)
        dtype = str(options.dtype).removeprefix("torch.")
        form = f"{dtype} {shape.layers} layers, keys then values, {shape.kv_heads} heads of {shape.dim}"
        return Layout(
            (Plane(_PLANE, Role.KV, shape.page_tokens, shape.page_elements * options.dtype.itemsize, form),)
        )

    @staticmethod
    def multipliers(config: Mapping[str, Any], head_dim: int) -> Multipliers:
        return Multipliers(attention=head_dim**-0.5)

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], options: ModelOptions):
        self._options, self._shape = options, _shape(config, options)
        self._eps = config.get("rms_norm_eps") or 1e-6
        self._rope = Rope(rope_parameters(config), self._shape.dim, options.device)
        self._multipliers = self.multipliers(config, self._shape.dim)
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        stored = [name for name in names if name in weights]
        # A tied matrix is saved once, under either name.
        tied = config.get("tie_word_embeddings") and len(stored) == 1
        embeddings = narrowest(weights[stored[0] if tied else names[0]], options)
        self._head = Linear(embeddings if tied else weights[names[1]], None, options)
        self._embeddings = self._head.matrix if tied and self._head.matrix else embeddings
        self._norm = weights["model.norm.weight"].to(options.device, options.dtype)
        self._layers = [
            _Layer(i, self._shape, self._eps, self._multipliers.residual, weights, options)
            for i in range(self._shape.layers)
        ]
        self._decoder = options.kernels and Decoder(
            options.kernels,
            [layer.for_kernels() for layer in self._layers],
            heads=self._shape.heads,
            kv_heads=self._shape.kv_heads,
            dim=self._shape.dim,
            page_tokens=options.page_tokens,
            page_dtype=options.dtype,
            eps=self._eps,
            query_scale=self._multipliers.attention,
            residual_scale=self._multipliers.residual,
        )
        # Rotating the queries also scales them.
        scales = [self._multipliers.attention] * self._shape.heads + [1.0] * self._shape.kv_heads
        self._scales = torch.tensor(scales, device=options.device)[:, None]

    def forward(self, batch: Batch, cache: Mapping[str, Tensor]) -> Tensor:
        dtype, table = self._options.dtype, batch.tables[_PLANE]
        pages, angles = cache[_PLANE].view(dtype), self._rope(batch.positions)
        x = self._embeddings[batch.tokens].to(torch.float32 if self._decoder else dtype)
        x = _times(x, self._multipliers.embedding)
        if self._decoder:
            places = Places(batch.positions, table.offsets[batch.sequences], table.pages)
            x = self._decoder(x, *angles, places, pages, batch.logit_rows)
        else:
            x = self._on_torch(x, *angles, batch, pages)
        normed = rms_norm(x, self._norm, self._eps, self._options.kernels)
        return _times(self._head(normed).float(), self._multipliers.logits)

    def _on_torch(self, x: Tensor, cos: Tensor, sin: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        attention = PagedAttention(self._shape, batch, _PLANE, pages, self._options.deterministic)
        cos, sin = (
            (torch.cat(halves, dim=-1)[:, None] * self._scales).to(x.dtype)
            for halves in ((cos, cos), (-sin, sin))
        )
        for layer in self._layers:
            attended = layer.attend(x, cos, sin, attention)
            if layer is self._layers[-1]:
                # The state is written; the rest matters only to the rows that are sampled.
                x, attended = x[batch.logit_rows], attended[batch.logit_rows]
            x = layer.mix(x, attended)
        return x
