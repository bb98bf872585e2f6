"""Causal, grouped-query attention over pages.

For each layer a page holds keys as `[heads, dim, tokens]`, then values as `[heads, tokens, dim]`. Either way
a product with them is a weighted sum of rows of the cache, so a CPU decodes without copying them out.

`_InPlace` and `_Ordered` make the same sums in the same order, so they give the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import lcm

import torch
from torch import Tensor
from torch.nn import functional

from workers.engines.base.tensors import to_device
from workers.engines.torch.batch import Batch, Chunk
from workers.engines.torch.layers.ops import ordered_matmul, weighted_rows

_KEY_BLOCK = 128
_QUERY_TILE = 64
# A group copies its contexts out of the cache. Where they share a prefix, they may outweigh the cache itself.
_GROUP_TOKENS = 2**16
# Softmax sums rows shorter than a vector register in another order.
_WIDTH_STEP = 16


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    dim: int
    page_tokens: int

    @property
    def page_elements(self) -> int:
        return self.layers * 2 * self.kv_heads * self.dim * self.page_tokens


class PagedAttention:
    """One step's attention. What all layers share is worked out once."""

    def __init__(self, shape: AttentionShape, batch: Batch, plane: str, cache: Tensor, exact: bool) -> None:
        """`cache` is `[pages, page_elements]`."""
        self._shape, self._cache = shape, cache.view(-1)
        pages = batch.tables[plane].lookup(batch.sequences, batch.positions // shape.page_tokens)
        slots = (batch.positions % shape.page_tokens)[:, None, None]
        slab = shape.dim * shape.page_tokens
        heads, channels = (torch.arange(n, device=cache.device) for n in (shape.kv_heads, shape.dim))
        slabs = pages[:, None, None] * shape.page_elements + heads[:, None] * slab
        keys = slabs + channels * shape.page_tokens + slots
        values = slabs + shape.kv_heads * slab + slots * shape.dim + channels
        self._places = torch.cat([keys, values], dim=1).flatten()
        reads_in_place = cache.device.type == "cpu" and cache.dtype == torch.float32
        self._groups: list[_Group] = []
        for chunks in _alike(batch.chunks):
            kind = _InPlace if reads_in_place and chunks[0].length == 1 else _Ordered if exact else _Fused
            self._groups.append(kind(shape, batch, plane, chunks, cache))

    def __call__(self, layer: int, heads: Tensor) -> Tensor:
        """Store the new keys and values, then attend.

        `heads` is `[rows, heads, dim]`: scaled queries, then keys, then values. The result is `[rows, -1]`.
        """
        shape = self._shape
        cache = self._cache[layer * (shape.page_elements // shape.layers) :]
        queries = heads[:, : shape.heads]
        # Not `scatter_`: on a CPU it rewrites all of a 16-bit tensor, over whatever a handoff is delivering.
        cache.index_copy_(0, self._places, heads[:, shape.heads :].reshape(-1))
        if len(self._groups) == 1:
            return self._groups[0].attend(cache, queries).flatten(1)
        result = queries.new_empty(queries.shape)
        for group in self._groups:
            result.index_copy_(0, group.rows, group.attend(cache, queries.index_select(0, group.rows)))
        return result.flatten(1)


def _alike(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Each chunk of a prompt alone; single tokens in groups of like context length, in the batch's order."""
    yield from ([chunk] for chunk in chunks if chunk.length > 1)
    group: list[Chunk] = []
    for chunk in sorted((chunk for chunk in chunks if chunk.length == 1), key=lambda chunk: -chunk.start):
        longest = group[0].start if group else 0
        if chunk.start + 64 < longest * 0.75 or (len(group) + 1) * longest > _GROUP_TOKENS:
            yield sorted(group)
            group = []
        group.append(chunk)
    if group:
        yield sorted(group)


class _Group(ABC):
    """Chunks of one length, whose contexts are padded to one width."""

    def __init__(self, shape: AttentionShape, batch: Batch, plane: str, chunks: list[Chunk], cache: Tensor):
        self.shape, self.count, self.length = shape, len(chunks), chunks[0].length
        self.start = max(chunk.start for chunk in chunks)
        self.rows = to_device([c.row + i for c in chunks for i in range(c.length)], cache.device)
        self.width = _round_up(self.start + self.length, lcm(_WIDTH_STEP, shape.page_tokens))
        positions = batch.positions[self.rows].view(self.count, self.length)
        # Padding repeats the sequence's last page: another's might hold NaN, which a weight of 0 keeps.
        indexes = torch.arange(self.width // shape.page_tokens, device=cache.device)
        indexes = indexes.minimum(positions[:, -1:] // shape.page_tokens)
        pages = batch.tables[plane].lookup(batch.sequences[self.rows[:: self.length], None], indexes)
        heads = torch.arange(shape.kv_heads, device=cache.device)
        # [count, kv_heads, pages]: which slab, one head's part of a page, holds the keys of layer 0.
        self.slabs = pages[:, None] * (shape.layers * 2 * shape.kv_heads) + heads[:, None]
        hidden = torch.arange(self.width, device=cache.device) > positions[:, None, :, None]
        # [count, 1, length, width], to add to the scores.
        self.mask = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

    @abstractmethod
    def attend(self, cache: Tensor, queries: Tensor) -> Tensor:
        """`cache` is flat, and begins at the layer's part of page 0."""

    def gather(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Keys as `[count, kv_heads, pages, dim, tokens]`, and values as `[count, kv_heads, width, dim]`."""
        shape, wanted = self.shape, self.slabs.flatten()
        slabs = cache.view(-1, shape.dim * shape.page_tokens)
        keys = slabs.index_select(0, wanted).view(*self.slabs.shape, shape.dim, shape.page_tokens)
        return keys, slabs[shape.kv_heads :].index_select(0, wanted).view(
            self.count, -1, self.width, shape.dim
        )


class _Fused(_Group):
    """Torch's own kernel, whose rounding depends on the shapes."""

    def attend(self, cache: Tensor, queries: Tensor) -> Tensor:
        keys, values = self.gather(cache)
        keys = keys.mT.contiguous().view(values.shape)
        attend = partial(functional.scaled_dot_product_attention, attn_mask=self.mask, scale=1.0)
        if self.length == 1:
            # The heads that share a key stand in for query positions.
            return attend(queries.unflatten(1, (self.shape.kv_heads, -1)), keys, values).flatten(1, 2)
        return attend(queries.transpose(0, 1)[None], keys, values, enable_gqa=True)[0].transpose(0, 1)


class _Ordered(_Group):
    """Products in a fixed order, in float32, a tile of queries at a time."""

    def attend(self, cache: Tensor, queries: Tensor) -> Tensor:
        shape, dim = self.shape, self.shape.dim
        keys, values = self.gather(cache)
        keys = keys.transpose(2, 3).contiguous().view(-1, dim, self.width).float()
        values = values.flatten(0, 1).float()
        result = queries.new_empty(queries.shape)
        grouped, results = (
            x.view(self.count, self.length, shape.kv_heads, -1, dim).transpose(1, 2)
            for x in (queries, result)
        )
        for first in range(0, self.length, _QUERY_TILE):
            last = min(first + _QUERY_TILE, self.length)
            width = _round_up(self.start + last, _WIDTH_STEP)
            tile = grouped[:, :, first:last]
            scores = ordered_matmul(tile.reshape(keys.shape[0], -1, dim).float(), keys[:, :, :width])
            seen_by_all = self.start + first if self.count == 1 else 0
            mask = self.mask[:, :, first:last, None, seen_by_all:width]
            scores.view(*tile.shape[:-1], width)[..., seen_by_all:].add_(mask)
            results[:, :, first:last] = _blockwise(_softmax(scores), values[:, :width]).view(tile.shape)
        return result


def _blockwise(weights: Tensor, values: Tensor) -> Tensor:
    blocks = map(ordered_matmul, weights.split(_KEY_BLOCK, dim=2), values.split(_KEY_BLOCK, dim=1))
    return reduce(Tensor.add_, blocks)


def _softmax(scores: Tensor) -> Tensor:
    if not scores.is_cuda:
        return scores.softmax(-1)
    # CUDA's softmax picks its kernel by the width.
    weights = (scores - scores.amax(-1, keepdim=True)).exp_()
    return weights / _blockwise(weights, weights.new_ones(len(weights), weights.shape[2], 1))


class _InPlace(_Group):
    """Single tokens, read straight from the cache."""

    def __init__(self, shape: AttentionShape, batch: Batch, plane: str, chunks: list[Chunk], cache: Tensor):
        super().__init__(shape, batch, plane, chunks, cache)
        index = torch.int32 if cache.numel() // min(shape.dim, shape.page_tokens) < 2**31 else torch.int64
        arange = partial(torch.arange, dtype=index)
        slabs = self.slabs.to(index).repeat_interleave(shape.heads // shape.kv_heads, dim=1)[..., None]
        self._key_rows = (slabs * shape.dim + arange(shape.dim)).flatten()
        self._key_starts = arange(0, len(self._key_rows), shape.dim)
        self._value_rows = (
            (slabs + shape.kv_heads) * shape.page_tokens + arange(shape.page_tokens)
        ).flatten()
        head_starts = arange(0, len(self._value_rows), self.width)
        self._value_starts = (head_starts[:, None] + arange(0, self.width, _KEY_BLOCK)).flatten()
        self._query_weights = torch.empty(len(self._key_rows))
        self._query_for_each_page = self._query_weights.view(self.count, shape.heads, -1, shape.dim).movedim(
            2, 0
        )
        self._mask = self.mask[:, 0]

    def attend(self, cache: Tensor, queries: Tensor) -> Tensor:
        shape = self.shape
        self._query_for_each_page.copy_(queries)
        scores = weighted_rows(
            cache.view(-1, shape.page_tokens), self._key_rows, self._key_starts, self._query_weights
        )
        weights = scores.view(self.count, shape.heads, -1).add_(self._mask).softmax(-1)
        blocks = weighted_rows(
            cache.view(-1, shape.dim), self._value_rows, self._value_starts, weights.view(-1)
        )
        return reduce(Tensor.add, blocks.view(self.count, shape.heads, -1, shape.dim).unbind(2))


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step
