"""Feed-forward blocks: one gated MLP, or a mixture of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.engines.torch.layers.ops import Linear, silu
from workers.engines.torch.models.deepseek.arithmetic import fixed_sum
from workers.engines.torch.models.deepseek.checkpoint import ModuleWeights, SharedConfig


@dataclass(frozen=True)
class MlpStyle:
    names: tuple[str, str, str]
    """Of the gate, up and down matrices."""
    limit: float = torch.inf

    def load(self, weights: ModuleWeights) -> tuple[Linear, Linear]:
        return weights.linear(*self.names[:2]), weights.linear(self.names[2])

    def activate(self, projected: Tensor) -> Tensor:
        gate, up = projected.clamp_(max=self.limit).chunk(2, -1)
        return silu(gate) * up.clamp(min=-self.limit)


class Mlp:
    def __init__(self, weights: ModuleWeights, style: MlpStyle) -> None:
        self._style = style
        self._gate_up, self._down = style.load(weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._style.activate(self._gate_up(x)))


class Experts:
    """The routed experts and the shared one. Each architecture has its own router."""

    def __init__(self, weights: ModuleWeights, config: SharedConfig, style: MlpStyle) -> None:
        self._style = style
        routed = weights.under("experts.")
        if "gate_up_proj" in routed:  # all experts in one tensor: `save_original_format=False`
            self._gate_up = routed.grouped(routed["gate_up_proj"]).groups
            self._down = routed.grouped(routed["down_proj"]).groups
        else:
            pairs = [style.load(routed.under(f"{expert}.")) for expert in range(config.n_routed_experts)]
            self._gate_up, self._down = zip(*pairs, strict=True)
        self._shared = Mlp(weights.under("shared_experts."), style) if config.n_shared_experts else None

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Float32; `chosen` and `shares` are `[rows, experts per token]`."""
        order = chosen.flatten().argsort(stable=True)
        # On a GPU this is the layer's one wait for the device.
        sizes = torch.bincount(chosen.flatten().cpu(), minlength=len(self._down)).tolist()
        inner = self._style.activate(_by_expert(self._gate_up, x[order // chosen.shape[1]], sizes))
        results = _by_expert(self._down, inner, sizes)
        by_row = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, chosen.shape)
        mixed = fixed_sum(by_row * shares[..., None], 1)[:, 0]
        return mixed if self._shared is None else mixed + self._shared(x)


def _by_expert(linears: Sequence[Linear], x: Tensor, sizes: list[int]) -> Tensor:
    parts = zip(linears, x.split(sizes), sizes, strict=True)
    return torch.cat([linear(part) for linear, part, size in parts if size])


def normalised(shares: Tensor) -> Tensor:
    return shares / (fixed_sum(shares, -1) + 1e-20)
