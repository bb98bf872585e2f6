"""Sums, products and attention whose result for a row does not depend on the other rows.

The order of a sum follows from its length. So every sum here has a length that the config fixes, and a
longer context means more blocks, never wider ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.engines.torch.kernels import sparse
from workers.engines.torch.layers.ops import ordered_matmul
from workers.engines.torch.models.deepseek.pages import Keys
from workers.engines.torch.options import ModelOptions

Angles = tuple[Tensor, Tensor]
"""Cosines and sines, `[rows, pairs]`."""


def fixed_sum(x: Tensor, dim: int) -> Tensor:
    """Sum by halving, and keep the dimension. Only elementwise additions, so one order on every device."""
    while (size := x.shape[dim]) > 1:
        if size % 2:
            return fixed_sum(x.narrow(dim, 1, size - 1), dim) + x.narrow(dim, 0, 1)
        low, high = x.chunk(2, dim)
        x = low + high
    return x


def fixed_softmax(x: Tensor, dim: int) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp_()
    return weights / fixed_sum(weights, dim)


def products(a: Tensor, b: Tensor, options: ModelOptions) -> Tensor:
    """`a[i] @ b[i]` for each `i`."""
    return ordered_matmul(a.contiguous(), b) if options.deterministic else torch.bmm(a, b)


def best(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` highest float32 scores, ascending. A tie goes to the earlier one."""
    bits = (scores + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    bits ^= (bits >> 31).bitwise_and_(0x7FFFFFFF)  # integers in the order of the floats
    unique = bits.long().bitwise_left_shift_(32).sub_(torch.arange(scores.shape[-1], device=scores.device))
    return unique.topk(count, sorted=False).indices.sort().values


def _turn(x: Tensor, y: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
    cos, sin = angles if x.dim() == 2 else (angles[0][:, None], angles[1][:, None])
    return x * cos - y * sin, y * cos + x * sin


def rotate_last(x: Tensor, angles: Angles) -> Tensor:
    """RoPE on neighbouring pairs of the last channels of `[rows, width]` or `[rows, heads, width]`."""
    plain = x.shape[-1] - 2 * angles[0].shape[-1]
    turned = torch.stack(_turn(x[..., plain::2], x[..., plain + 1 :: 2], angles), -1).flatten(-2)
    return torch.cat([x[..., :plain].float(), turned], -1)


def rotate_first(x: Tensor, angles: Angles) -> Tensor:
    """RoPE on the first channels, whose first half is paired with their second."""
    pairs = angles[0].shape[-1]
    turned = _turn(x[..., :pairs], x[..., pairs : 2 * pairs], angles)
    return torch.cat([*turned, x[..., 2 * pairs :].float()], -1)


def attend(queries: Tensor, sources: Sequence[Keys], sinks: Tensor, options: ModelOptions) -> Tensor:
    """Attention of scaled `queries [rows, heads, width]` to keys that are also the values, in float32.

    A block of keys that is all hidden from a row leaves that row's bits alone; the first must not be.
    `sinks [heads]` are logits with no value.
    """
    if options.kernels:
        stored = [(plane.entries(layer), *selection) for plane, layer, selection in sources]
        return sparse.attend(options.kernels, queries, stored, sinks)
    queries = queries.mT.contiguous()
    peak = sinks[None, :, None]
    total, mixed = torch.ones_like(peak), torch.zeros_like(peak)
    for keys, hidden in (block for source in sources for block in source.blocks()):
        scores = products(keys, queries, options).mT.contiguous().masked_fill_(hidden[:, None], -torch.inf)
        earlier, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        fade, weights = (earlier - peak).exp_(), scores.sub_(peak).exp_()
        total = total * fade + fixed_sum(weights, -1)
        mixed = mixed * fade + products(weights, keys, options)
    return mixed / total
