"""V4's layers, end to end."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from transfer.pages.layout import Layout
from workers.checkpoint.files import CheckpointError
from workers.engines.torch.batch import Batch
from workers.engines.torch.layers.ops import Linear, narrowest, sigmoid, softplus
from workers.engines.torch.models.base import Model
from workers.engines.torch.models.deepseek.arithmetic import best
from workers.engines.torch.models.deepseek.checkpoint import ModuleWeights
from workers.engines.torch.models.deepseek.experts import Experts, MlpStyle, normalised
from workers.engines.torch.models.deepseek.pages import ForwardContext
from workers.engines.torch.models.deepseek.v4.attention import Attention
from workers.engines.torch.models.deepseek.v4.config import RENAMES, V4Config, ropes
from workers.engines.torch.models.deepseek.v4.state import State, planes
from workers.engines.torch.models.deepseek.v4.streams import Connection
from workers.engines.torch.options import ModelOptions

_SCORING: dict[str, Callable[[Tensor], Tensor]] = {
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt_(),
    "sigmoid": sigmoid,
}


class _Mixture:
    """A hashed layer looks a token's experts up by its id; the others choose by score and bias."""

    def __init__(self, weights: ModuleWeights, config: V4Config, *, hashed: bool) -> None:
        if config.scoring_func not in _SCORING:
            raise CheckpointError(
                f"the torch engine lacks the scoring {config.scoring_func!r}; use --engine vllm"
            )
        self._config, self._hashed = config, hashed
        self._gate = Linear(weights["gate.weight"], None, weights.in_float32().options)
        self._steering = (
            weights.tensor("gate.tid2eid", torch.int64) if hashed else weights.tensor("gate.bias")
        )
        self._experts = Experts(weights, config, MlpStyle(("w1", "w3", "w2"), config.swiglu_limit))

    def __call__(self, x: Tensor, tokens: Tensor) -> Tensor:
        c = self._config
        scores = _SCORING[c.scoring_func](self._gate(x.float()))
        chosen = (
            self._steering[tokens] if self._hashed else best(scores + self._steering, c.num_experts_per_tok)
        )
        return self._experts(x, chosen, normalised(scores.gather(1, chosen)) * c.routed_scaling_factor)


class _Layer:
    def __init__(self, weights: ModuleWeights, config: V4Config, layer: int) -> None:
        self._attention_connection = Connection(weights.under("hc_attn_"), config)
        self._attention_norm = weights.norm("attn_norm", config.rms_norm_eps)
        self._attention = Attention(weights.under("attn."), config, layer)
        self._mlp_connection = Connection(weights.under("hc_ffn_"), config)
        self._mlp_norm = weights.norm("ffn_norm", config.rms_norm_eps)
        self._mlp = _Mixture(weights.under("ffn."), config, hashed=config.is_hashed(layer))

    def __call__(self, streams: Tensor, tokens: Tensor, state: State) -> Tensor:
        streams = self._attention_connection.around(
            lambda x: self._attention(self._attention_norm(x), state), streams
        )
        return self._mlp_connection.around(lambda x: self._mlp(self._mlp_norm(x), tokens), streams)


class DeepseekV4(Model):
    @staticmethod
    def layout(config: Mapping[str, Any], options: ModelOptions) -> Layout:
        return Layout(tuple(vectors.plane for vectors in planes(V4Config.read(config), options).values()))

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], options: ModelOptions):
        self._config = c = V4Config.read(config)
        self._options, self._planes = options, planes(c, options)
        self._ropes = ropes(config, c.head_dim, options.device)
        model = ModuleWeights.open(weights, options, RENAMES)
        self._embedding = narrowest(model["embed_tokens.weight"], options)
        self._layers = [_Layer(model.under(f"layers.{n}."), c, n) for n in range(c.num_hidden_layers)]
        self._connection = Connection(model.under("hc_head_"), c)
        self._norm, self._head = model.norm("norm", c.rms_norm_eps), model.head("head", c)

    def forward(self, batch: Batch, cache: Mapping[str, Tensor]) -> Tensor:
        state = State(ForwardContext(batch, cache, self._options), self._config, self._planes, self._ropes)
        streams = self._embedding[batch.tokens].float()[:, None].repeat(1, self._config.hc_mult, 1)
        for layer in self._layers:
            streams = layer(streams, batch.tokens, state)
        return self._head(self._norm(self._connection.collapse(streams[batch.logit_rows]))).float()
