"""V4's planes, and the addresses in them that all layers of one step share."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from transfer.pages.layout import Role
from workers.engines.torch.layers.rope import Rope
from workers.engines.torch.models.deepseek.indexer import Search
from workers.engines.torch.models.deepseek.pages import ForwardContext, Paged, Selection, Vectors
from workers.engines.torch.models.deepseek.v4.config import HEAVY, SPARSE, V4Config
from workers.engines.torch.options import ModelOptions


def planes(c: V4Config, options: ModelOptions) -> dict[str, Vectors]:
    """A tail holds each token's value and gate until the token's group has been pooled into an entry.

    In a sparse layer a token also counts towards the next group, with a second value and gate.
    """
    sparse, heavy = c.layer_types.count(SPARSE), c.layer_types.count(HEAVY)
    near, far, width, index_width = c.compress_rate_csa, c.compress_rate_hca, c.head_dim, c.index_head_dim
    every = [
        Vectors("window", Role.WINDOW, c.num_hidden_layers, width, options, 1, c.sliding_window - 1),
        Vectors("sparse_kv", Role.KV, sparse, width, options, near),
        Vectors("sparse_tail", Role.COMPRESSOR, sparse, 4 * width, options, near, near),
        Vectors("index_k", Role.INDEX_K, sparse, index_width, options, near),
        Vectors("index_tail", Role.COMPRESSOR, sparse, 4 * index_width, options, near, near),
        Vectors("heavy_kv", Role.KV, heavy, width, options, far),
        Vectors("heavy_tail", Role.COMPRESSOR, heavy, 2 * width, options, far, 0),
    ]
    return {vectors.name: vectors for vectors in every if vectors.layers}


class Groups:
    """For one kind of compressor: where the new tokens go, and the groups that they complete."""

    def __init__(self, tail: Vectors, entries: Vectors, step: ForwardContext, rope: Rope) -> None:
        self.tail, self.entries = Paged(tail, step), Paged(entries, step)
        self.token_slots = self.tail.new_slots()
        ratio, before = tail.ratio, tail.lookback or 0
        ends = np.flatnonzero((step.positions + 1) % ratio == 0)
        self.completed = len(ends)
        if not self.completed:
            return
        sequences, starts = step.upload(np.stack([step.sequences[ends], step.positions[ends] + 1 - ratio]))
        members = starts[:, None] - before + step.arange(before + ratio)
        self.members = Selection(self.tail.slots(sequences[:, None], members), members < 0)
        self.entry_slots = self.entries.slots(sequences, starts // ratio)
        self.angles = rope(starts)


class State:
    """The parts for compressed layers are made on first use, since a config may have no such layer."""

    def __init__(
        self, step: ForwardContext, config: V4Config, planes: Mapping[str, Vectors], ropes: tuple[Rope, Rope]
    ):
        self._step, self._config, self._planes, self._rope = step, config, planes, ropes[1]
        positions = step.batch.positions
        self.plain_angles, self.scaled_angles = (rope(positions) for rope in ropes)
        self.window = Paged(planes["window"], step)
        self.window_slots = self.window.new_slots()
        self.recent = self.window.select(positions[:, None] - step.arange(config.sliding_window))

    def _groups(self, tail: str, entries: str) -> Groups:
        return Groups(self._planes[tail], self._planes[entries], self._step, self._rope)

    @cached_property
    def sparse(self) -> Groups:
        return self._groups("sparse_tail", "sparse_kv")

    @cached_property
    def index(self) -> Groups:
        return self._groups("index_tail", "index_k")

    @cached_property
    def search(self) -> Search:
        return Search(self.index.entries, self.sparse.entries, self._config.index_topk)

    @cached_property
    def heavy(self) -> Groups:
        return self._groups("heavy_tail", "heavy_kv")

    @cached_property
    def all_heavy(self) -> Selection:
        return self.heavy.entries.select_all()
