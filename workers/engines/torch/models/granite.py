"""IBM's dense Granite models: Llama with four multipliers."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from workers.engines.torch.models.llama import Llama, Multipliers
from workers.engines.torch.options import ModelOptions


class Granite(Llama):
    @staticmethod
    def multipliers(config: Mapping[str, Any], head_dim: int) -> Multipliers:
        return Multipliers(
            attention=config.get("attention_multiplier", 1.0),
            embedding=config.get("embedding_multiplier", 1.0),
            residual=config.get("residual_multiplier", 1.0),
            logits=1 / config.get("logits_scaling", 1.0),
        )


class Granite4(Granite):
    """The `granitemoehybrid` checkpoints that have neither experts nor Mamba layers."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], options: ModelOptions):
        super().__init__(config, _WithLlamaNames(weights), options)


class _WithLlamaNames(Mapping[str, Tensor]):
    """Granite 4 calls its MLP a shared expert, and stores the gate and up projections as one matrix."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Tensor:
        layer, _, part = name.partition(".mlp.")
        if part == "down_proj.weight":
            return self._weights[f"{layer}.shared_mlp.output_linear.weight"]
        if part in ("gate_proj.weight", "up_proj.weight"):
            gate, up = self._weights[f"{layer}.shared_mlp.input_linear.weight"].chunk(2)
            return gate if part == "gate_proj.weight" else up
        return self._weights[name]

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
