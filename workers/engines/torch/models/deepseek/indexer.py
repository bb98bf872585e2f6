"""The sparse indexer: which entries each row attends to, chosen through index-K."""

import numpy as np
import torch
from torch import Tensor

from workers.engines.torch.kernels import sparse
from workers.engines.torch.models.deepseek.arithmetic import best, products
from workers.engines.torch.models.deepseek.pages import Paged, Selection, ragged

_BLOCK = 256
# Elements in flight while scoring: within a CPU's cache, and enough to fill a GPU.
_SLAB = {"cpu": 1 << 19, "cuda": 1 << 26}


class Search:
    """One step's search of index-K, planned once for all layers.

    On torch, the work is a flat list of (row, block of keys) pairs, so prefill and decode rows take one path
    and a short sequence is not scored to the length of a long one. A row with at most `top_k` entries takes
    them all and has no pairs.
    """

    def __init__(self, index: Paged, kv: Paged, top_k: int) -> None:
        self._index, self._kv, self._top_k = index, kv, top_k
        step = index.step
        counts = (step.positions + 1) // index.ratio
        row_blocks = np.where(counts > top_k, -(-counts // _BLOCK), 0)
        self._blocks = int(row_blocks.max())
        if not self._blocks or step.options.kernels:
            return
        sequence_blocks = row_blocks[step.last_rows]
        owners, numbers = map(step.upload, ragged(sequence_blocks))
        self._slots = index.slots(owners[:, None], numbers[:, None] * _BLOCK + step.arange(_BLOCK))
        rows, blocks = ragged(row_blocks)
        first_blocks = np.cumsum(sequence_blocks) - sequence_blocks
        sources, targets = first_blocks[step.sequences[rows]] + blocks, rows * self._blocks + blocks
        self._pairs = step.upload(np.stack([rows, sources, targets]))
        self._unseen = step.arange(self._blocks * _BLOCK) >= step.upload(counts)[:, None]

    @property
    def needed(self) -> bool:
        return self._blocks > 0

    def everything(self) -> Selection:
        """The selection while no search is `needed`."""
        return self._kv.select_all(self._top_k)

    def top(self, layer: int, queries: Tensor, head_weights: Tensor) -> Selection:
        """The entries with the highest `sum over heads of weight * relu(query . key)`, in order of position.

        The published score also has two positive constant factors, which cannot change the order.
        """
        options = self._index.step.options
        if options.kernels:
            stored = self._index.entries(layer), self._index.index()
            return self._kv.select(
                sparse.search(options.kernels, queries, head_weights, *stored, self._top_k)
            )
        keys = self._index.read(layer, self._slots).mT.contiguous()
        scores = queries.new_zeros(len(queries) * self._blocks, _BLOCK)
        slab = _SLAB[options.device.type]
        for rows, sources, targets in self._pairs.split(1 + slab // (_BLOCK * sum(queries.shape[1:])), 1):
            matches = products(queries.index_select(0, rows), keys.index_select(0, sources), options)
            summed = products(head_weights.index_select(0, rows)[:, None], matches.relu_(), options)
            scores.index_copy_(0, targets, summed[:, 0])
        scores = scores.view(len(queries), -1).masked_fill_(self._unseen, -torch.inf)
        chosen = [best(part, self._top_k) for part in scores.split(1 + slab // scores.shape[1])]
        return self._kv.select(torch.cat(chosen))
