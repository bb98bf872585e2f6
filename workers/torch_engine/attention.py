"""Causal, grouped-query attention over pages.

For each layer a page holds keys as `[heads, dim, tokens]`, then values as `[heads, tokens, dim]`. Either way
a product with them is a weighted sum of rows of the pool, so a CPU decodes without copying them out.

`_InPlace` and `_Ordered` make the same sums in the same order, so they give the same bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import lcm

import torch
from torch import Tensor
from torch.nn import functional

from workers.torch_engine.batch import Batch, Chunk, to_device
from workers.torch_engine.ops import ordered_matmul, weighted_rows

_KEY_BLOCK = 128
_QUERY_TILE = 32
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

    def __init__(self, shape: AttentionShape, batch: Batch, plane: str, pool: Tensor, exact: bool) -> None:
        """`pool` is `[pages, page_elements]`."""
        by_head = pool.view(-1, shape.layers, 2, shape.kv_heads, shape.dim * shape.page_tokens)
        self._keys = by_head[:, :, 0].unflatten(-1, (shape.dim, shape.page_tokens))
        self._values = by_head[:, :, 1].unflatten(-1, (shape.page_tokens, shape.dim))
        table = batch.tables[plane]
        self._pages = table.lookup(batch.sequences, batch.positions // shape.page_tokens)
        self._slots = batch.positions % shape.page_tokens
        reads_in_place = pool.device.type == "cpu" and pool.dtype == torch.float32
        self._groups: list[_Group] = []
        for chunks in _alike(batch.chunks):
            kind = _InPlace if reads_in_place and chunks[0].length == 1 else _Ordered if exact else _Fused
            self._groups.append(kind(shape, batch, plane, chunks, pool))

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the new keys and values, then attend. All are `[rows, heads, dim]`."""
        key_pages, value_pages = self._keys[:, layer], self._values[:, layer]
        key_pages[self._pages, :, :, self._slots] = keys
        value_pages[self._pages, :, self._slots] = values
        result = queries.new_empty(queries.shape)
        for group in self._groups:
            attended = group.attend(layer, queries.index_select(0, group.rows), key_pages, value_pages)
            result.index_copy_(0, group.rows, attended)
        return result


def _alike(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Each chunk of a prompt alone; single tokens in groups of about one context length, the longest first."""
    yield from ([chunk] for chunk in chunks if chunk.length > 1)
    group: list[Chunk] = []
    for chunk in sorted((chunk for chunk in chunks if chunk.length == 1), key=lambda chunk: -chunk.start):
        if group and chunk.start + 64 < group[0].start * 0.75:
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group


class _Group:
    """Chunks of one length, whose contexts are padded to one width."""

    def __init__(self, shape: AttentionShape, batch: Batch, plane: str, chunks: list[Chunk], pool: Tensor):
        self.shape, self.pool, self.count = shape, pool, len(chunks)
        self.start, self.length = chunks[0].start, chunks[0].length
        self.rows = to_device([c.row + i for c in chunks for i in range(c.length)], pool.device)
        self.width = _round_up(self.start + self.length, lcm(_WIDTH_STEP, shape.page_tokens))
        positions = batch.positions[self.rows].view(self.count, self.length)
        # Padding repeats the sequence's last page: another's might hold NaN, which a weight of 0 lets through.
        indexes = torch.arange(self.width // shape.page_tokens, device=pool.device)
        indexes = indexes.minimum(positions[:, -1:] // shape.page_tokens)
        self.pages = batch.tables[plane].lookup(batch.sequences[self.rows[:: self.length], None], indexes)
        self.hidden = torch.arange(self.width, device=pool.device) > positions[:, None, :, None]
        """`[count, 1, length, width]`: the keys that each query must not see."""
        self.prepare()

    def prepare(self) -> None:
        """Work out what else the layers share."""

    def attend(self, layer: int, queries: Tensor, key_pages: Tensor, value_pages: Tensor) -> Tensor:
        raise NotImplementedError

    def gather(self, pages: Tensor, order: tuple[int, ...]) -> Tensor:
        """The group's pages of one layer, `[count, page, head, ., .]` permuted to `order`."""
        return pages.index_select(0, self.pages.flatten()).unflatten(0, self.pages.shape).permute(order)


class _Fused(_Group):
    """Torch's own kernel, whose rounding depends on the shapes."""

    def prepare(self) -> None:
        self._mask = self.pool.new_zeros(self.hidden.shape).masked_fill_(self.hidden, -torch.inf)

    def attend(self, layer: int, queries: Tensor, key_pages: Tensor, value_pages: Tensor) -> Tensor:
        keys = self.gather(key_pages, (0, 2, 1, 4, 3)).contiguous().flatten(2, 3)
        values = self.gather(value_pages, (0, 2, 1, 3, 4)).flatten(2, 3)
        if self.length == 1:
            # The heads that share a key stand in for query positions.
            grouped = queries.unflatten(1, (self.shape.kv_heads, -1))
            return functional.scaled_dot_product_attention(grouped, keys, values, self._mask).flatten(1, 2)
        by_head = queries.transpose(0, 1)[None]
        result = functional.scaled_dot_product_attention(by_head, keys, values, self._mask, enable_gqa=True)
        return result[0].transpose(0, 1)


class _Ordered(_Group):
    """Products in a fixed order, in float32, a tile of queries at a time."""

    def attend(self, layer: int, queries: Tensor, key_pages: Tensor, value_pages: Tensor) -> Tensor:
        count, kv_heads, dim = self.count, self.shape.kv_heads, self.shape.dim
        keys = self.gather(key_pages, (0, 2, 3, 1, 4)).reshape(-1, dim, self.width).float()
        values = self.gather(value_pages, (0, 2, 1, 3, 4)).reshape(-1, self.width, dim).float()
        scaled = (queries.float() * dim**-0.5).view(count, self.length, kv_heads, -1, dim).transpose(1, 2)
        tiles = []
        for first in range(0, self.length, _QUERY_TILE):
            last = min(first + _QUERY_TILE, self.length)
            width = _round_up(self.start + last, _WIDTH_STEP)
            tile = scaled[:, :, first:last]
            scores = ordered_matmul(tile.reshape(len(keys), -1, dim), keys[:, :, :width])
            seen_by_all = self.start + first if count == 1 else 0
            hidden = self.hidden[:, :, first:last, None, seen_by_all:width]
            scores.view(*tile.shape[:-1], width)[..., seen_by_all:].masked_fill_(hidden, -torch.inf)
            tiles.append(_blockwise(_softmax(scores), values[:, :width]).view(tile.shape))
        return torch.cat(tiles, dim=2).transpose(1, 2).reshape(queries.shape).to(queries.dtype)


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
    """Single tokens, read straight from the pool."""

    def prepare(self) -> None:
        shape = self.shape
        small = self.pool.numel() // min(shape.dim, shape.page_tokens) < 2**31
        index = torch.int32 if small else torch.int64
        kv_head = torch.arange(shape.heads) // (shape.heads // shape.kv_heads)
        # [count, heads, pages, 1]: which [dim, tokens] slab of the pool holds the keys of layer 0.
        slabs = (self.pages[:, None] * (shape.layers * 2 * shape.kv_heads) + kv_head[:, None]).to(index)[
            ..., None
        ]
        self._key_rows = (slabs * shape.dim + torch.arange(shape.dim, dtype=index)).flatten()
        self._key_starts = torch.arange(0, len(self._key_rows), shape.dim, dtype=index)
        slots = torch.arange(shape.page_tokens, dtype=index)
        self._value_rows = ((slabs + shape.kv_heads) * shape.page_tokens + slots).flatten()
        head_starts = torch.arange(0, len(self._value_rows), self.width, dtype=index)
        self._value_starts = (
            head_starts[:, None] + torch.arange(0, self.width, _KEY_BLOCK, dtype=index)
        ).flatten()
        self._repeated = torch.empty(*slabs.shape[:-1], shape.dim)
        self._mask = torch.zeros(self.hidden.shape).masked_fill_(self.hidden, -torch.inf)[:, 0]

    def attend(self, layer: int, queries: Tensor, key_pages: Tensor, value_pages: Tensor) -> Tensor:
        shape = self.shape
        pool = self.pool.view(-1)[layer * (shape.page_elements // shape.layers) :]
        self._repeated.copy_((queries * shape.dim**-0.5)[:, :, None])
        scores = weighted_rows(
            pool.view(-1, shape.page_tokens), self._key_rows, self._key_starts, self._repeated.view(-1)
        )
        weights = scores.view(self.count, shape.heads, -1).add_(self._mask).softmax(-1)
        blocks = weighted_rows(
            pool.view(-1, shape.dim), self._value_rows, self._value_starts, weights.view(-1)
        )
        return reduce(Tensor.add, blocks.view(self.count, shape.heads, -1, shape.dim).unbind(2))


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step
