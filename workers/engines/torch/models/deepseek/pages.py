"""How DeepSeek's state lies in pages, and how one step addresses it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from transfer.pages.layout import Plane, Role
from workers.engines.base.tensors import to_device
from workers.engines.torch.batch import Batch
from workers.engines.torch.kernels.sparse import Index
from workers.engines.torch.options import ModelOptions

Numbers = npt.NDArray[np.int64]

KEY_BLOCK = 64
"""Attention reads this many keys at a time."""

_FP8 = torch.float8_e4m3fn
_SCALE_BYTES = 4


@dataclass(frozen=True)
class Vectors:
    """A plane whose pages are `[layers, entries, width]`.

    A sliding plane has an entry for each token, any other for each `ratio` tokens. An fp8 entry ends in a
    float32 scale.
    """

    name: str
    role: Role
    layers: int
    width: int
    options: ModelOptions
    ratio: int = 1
    lookback: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        chosen = self.options.index_dtype if self.role is Role.INDEX_K else "auto"
        return {"auto": self.options.dtype, "bfloat16": torch.bfloat16, "fp8": _FP8}[chosen]

    @property
    def entry_bytes(self) -> int:
        return self.width * self.dtype.itemsize + (_SCALE_BYTES if self.dtype == _FP8 else 0)

    @property
    def entry_tokens(self) -> int:
        return self.ratio if self.lookback is None else 1

    @property
    def page_entries(self) -> int:
        return math.lcm(self.options.page_tokens, self.entry_tokens) // self.entry_tokens

    @property
    def plane(self) -> Plane:
        kind = str(self.dtype).removeprefix("torch.") + ("+scale" if self.dtype == _FP8 else "")
        return Plane(
            self.name,
            self.role,
            page_tokens=self.page_entries * self.entry_tokens,
            page_bytes=self.layers * self.page_entries * self.entry_bytes,
            format=f"{kind}[{self.layers},{self.page_entries},{self.width}]",
            ratio=self.ratio,
            lookback=self.lookback,
        )


def ragged(sizes: Numbers) -> tuple[Numbers, Numbers]:
    """For runs of these sizes laid end to end: each element's run, and its place in the run."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    return runs, np.arange(len(runs)) - (np.cumsum(sizes) - sizes)[runs]


class ForwardContext:
    """A batch and the cache. Shapes are worked out from the host's copy of the positions, with no sync."""

    def __init__(self, batch: Batch, cache: Mapping[str, Tensor], options: ModelOptions) -> None:
        self.batch, self.cache, self.options = batch, cache, options
        _, starts, lengths = np.array(batch.chunks, dtype=np.int64).T
        self.sequences, offsets = ragged(lengths)
        self.positions: Numbers = starts[self.sequences] + offsets
        self.last_rows: Numbers = np.cumsum(lengths) - 1

    def upload(self, numbers: Numbers) -> Tensor:
        return to_device(numbers, self.options.device)

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.options.device)


class Selection(NamedTuple):
    """The keys of each row: `[rows, n]` slots, and which of those are not the row's to see."""

    slots: Tensor
    hidden: Tensor


class Paged:
    """One plane during one step. A *slot* is an entry's place in the cache, the same for every layer."""

    def __init__(self, vectors: Vectors, step: ForwardContext) -> None:
        self.step, self.ratio = step, vectors.ratio
        self._table = step.batch.tables[vectors.name]
        self._dtype, self._layers, self._page_entries = vectors.dtype, vectors.layers, vectors.page_entries
        entries = step.cache[vectors.name].view(-1, vectors.entry_bytes)
        self._entries = entries if self._dtype == _FP8 else entries.view(self._dtype)

    def slots(self, sequences: Tensor, entries: Tensor) -> Tensor:
        pages = self._table.lookup(sequences, entries // self._page_entries)
        return pages * (self._layers * self._page_entries) + entries % self._page_entries

    def new_slots(self) -> Tensor:
        """Where the step's tokens go, in a plane with an entry for each token."""
        return self.slots(self.step.batch.sequences, self.step.batch.positions)

    def entries(self, layer: int) -> Tensor:
        """A layer's entries by slot, as stored."""
        return self._entries[layer * self._page_entries :]

    def write(self, layer: int, slots: Tensor, values: Tensor) -> None:
        stored = _to_fp8(values) if self._dtype == _FP8 else values.to(self._dtype)
        self.entries(layer).index_copy_(0, slots, stored)

    def read(self, layer: int, slots: Tensor) -> Tensor:
        """A float32 copy. New entries are read back too, so chunking cannot change their rounding."""
        stored = self.entries(layer).index_select(0, slots.flatten())
        values = _from_fp8(stored) if self._dtype == _FP8 else stored.float()
        return values.view(*slots.shape, -1)

    def select(self, entries: Tensor) -> Selection:
        """Of `entries` (`[rows, n]` or `[n]`), each row sees those that are complete at its position."""
        batch = self.step.batch
        hidden = (entries < 0) | (entries >= (batch.positions[:, None] + 1) // self.ratio)
        return Selection(self.slots(batch.sequences[:, None], entries), hidden)

    def select_all(self, limit: int | None = None) -> Selection:
        """Every complete entry, where no row has more than `limit`."""
        most = (int(self.step.positions.max()) + 1) // self.ratio
        padded = -(-most // KEY_BLOCK) * KEY_BLOCK
        return self.select(self.step.arange(padded if limit is None else min(padded, limit)))

    def index(self) -> Index:
        """Where the rows' complete entries are, in a plane that does not slide."""
        batch, table = self.step.batch, self._table
        counts, tables = (batch.positions + 1) // self.ratio, table.offsets[batch.sequences]
        return Index(counts, tables, table.pages, self._page_entries, self._layers * self._page_entries)


class Keys(NamedTuple):
    """A selection of one layer's entries, to attend to."""

    plane: Paged
    layer: int
    selection: Selection

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Copies, and which are hidden. Those may be in another's page and hold NaN, so they are zeroed."""
        for start in range(0, self.selection.slots.shape[1], KEY_BLOCK):
            slots, hidden = (part[:, start : start + KEY_BLOCK] for part in self.selection)
            yield self.plane.read(self.layer, slots).masked_fill_(hidden[..., None], 0), hidden


def _to_fp8(values: Tensor) -> Tensor:
    wide = values.float()
    scales = wide.abs().amax(-1, keepdim=True).clamp_(min=1e-12) / torch.finfo(_FP8).max
    return torch.cat([(wide / scales).to(_FP8).view(torch.uint8), scales.view(torch.uint8)], -1)


def _from_fp8(stored: Tensor) -> Tensor:
    scales = stored[:, -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return stored[:, :-_SCALE_BYTES].view(_FP8).float() * scales
