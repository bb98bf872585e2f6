"""Hyper-connections: several float32 residual streams `[rows, streams, hidden]` in place of one."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from workers.engines.torch.layers.ops import Linear, rms_norm, sigmoid
from workers.engines.torch.models.deepseek.arithmetic import fixed_softmax, fixed_sum, products
from workers.engines.torch.models.deepseek.checkpoint import ModuleWeights
from workers.engines.torch.models.deepseek.v4.config import V4Config


class Connection:
    """Gates, made from the streams, that read them into a block, write its result back, and mix them."""

    def __init__(self, weights: ModuleWeights, config: V4Config) -> None:
        self._config, self._options = config, weights.options
        scale, n = weights["scale"].float(), config.hc_mult
        # One scale each for reading, writing and mixing. The last connection only reads.
        scales = scale.repeat_interleave(torch.tensor([n, n, n * n][: len(scale)]))
        matrix = weights["fn"].float() * scales[:, None]
        self._project = Linear(matrix, weights["base"], weights.in_float32().options)

    def around(self, block: Callable[[Tensor], Tensor], streams: Tensor) -> Tensor:
        n = self._config.hc_mult
        read, write, mix = self._gates(streams).split([n, n, n * n], 1)
        result = block(self._read(read, streams))
        mixed = products(self._balance(mix), streams, self._options)
        return mixed.add_((2 * sigmoid(write))[..., None] * result[:, None])

    def collapse(self, streams: Tensor) -> Tensor:
        return self._read(self._gates(streams), streams)

    def _gates(self, streams: Tensor) -> Tensor:
        return self._project(
            rms_norm(streams.flatten(1), None, self._config.rms_norm_eps, self._options.kernels)
        )

    def _read(self, gates: Tensor, streams: Tensor) -> Tensor:
        return fixed_sum((sigmoid(gates) + self._config.hc_eps)[..., None] * streams, 1)[:, 0]

    def _balance(self, logits: Tensor) -> Tensor:
        """Sinkhorn's iteration towards a doubly stochastic matrix; gives `[rows, to, from]`."""
        n, eps = self._config.hc_mult, self._config.hc_eps
        # Rows go last, where each of the many small operations can run along them.
        mix = fixed_softmax(logits.T.contiguous().unflatten(0, (n, n)), 1) + eps
        sources, targets = mix.split(1, 0), mix.split(1, 1)  # views, which follow the divisions
        floor = mix.new_full([1], eps)
        for lines in [sources, *[targets, sources] * (self._config.hc_sinkhorn_iters - 1)]:
            mix.div_(reduce(torch.add, lines, floor))
        return mix.permute(2, 1, 0)
