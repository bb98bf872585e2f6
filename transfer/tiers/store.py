"""What both cache tiers do: keep the blocks of sequences in runs, and find them by prefix hash.

A *block* is all that the planes that do not slide hold between two resume points. Its *key* is the prefix
hash at its end. A *run* is some consecutive blocks, filed under the key of the first. A *window* is all
that the sliding planes need to resume after a block.

Every method blocks, may be called from any thread, and takes a fault for a miss.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from transfer.tiers.counters import Counters

KEY_BYTES = 16

TierName = Literal["host", "disk"]
Bytes = npt.NDArray[np.uint8]
"""Flat and contiguous."""

_RUN_BYTES = 2**23
_FEWEST_RUNS = 16


@dataclass(frozen=True)
class BlockShape:
    fingerprint: str
    """Of all that decides the pages' bytes, their order in a block, and their digests."""
    tokens: int
    nbytes: int
    """0 if every plane slides."""
    slides: bool
    """Whether a resume point needs a window."""


class Address(NamedTuple):
    start: int
    """The index of the first block in its sequence. For a window, that of the block after it."""
    key: bytes
    """Of the first block. For a window, of the block before it."""
    is_window: bool = False


@dataclass(frozen=True)
class Record:
    """A stored run, or a window, which is laid out as a run of one block."""

    address: Address
    keys: bytes
    digests: bytes
    """Equally many bytes for each block, from the first seal of its pages."""
    block_bytes: int
    handle: Any = field(default=None, compare=False)
    """The store's own."""

    @property
    def blocks(self) -> int:
        return len(self.keys) // KEY_BYTES


class Run(NamedTuple):
    record: Record
    blocks: range
    """Those that belong to the sequence, by their indexes in it. The record may go on with another's."""


@dataclass
class Found:
    """What a store has of one sequence."""

    keys: bytes
    resumable: int
    """So many blocks are there with all planes, the window after the last included."""
    runs: Sequence[Run]
    """From block 0, without a gap. They may go on past `resumable`."""
    window: Run | None
    lacking: Sequence[range]
    """The runs to `write`, in order."""
    lacks_window: bool
    """After the last of `keys`."""
    stamp: int
    """The time of this use, which all of the sequence's records get. Of equal ones, the last goes first."""
    written: bool = False


class TierStore(ABC):
    name: TierName

    def __init__(self, shape: BlockShape, limit: int) -> None:
        self.shape = shape
        self.limit = limit
        self.counters = Counters(self.name)
        self.epoch = 0
        """The highest cache epoch under which its pages may have been written."""
        self.on_change: Callable[[Address, bytes | None], None] = lambda *_: None
        """Hears, on any thread, of a new record's keys, or None for one that has gone."""
        self._run_blocks = max(1, min(_RUN_BYTES, limit // _FEWEST_RUNS) // max(1, shape.nbytes))

    @property
    @abstractmethod
    def used(self) -> int:
        """The bytes that count against `limit`, as last seen. Does not block."""

    def find(self, keys: bytes) -> Found:
        """Look up a sequence by the keys of all its blocks from the first, joined. This counts as a use."""
        stamp, total, end = time.time_ns(), len(keys) // KEY_BYTES, 0
        runs = []
        while end < total and (record := self._use(Address(end, _key(keys, end)), stamp)):
            runs.append(Run(record, range(end, end := end + _common_blocks(record.keys, keys, end))))
        resumable, window = end, None
        while self.shape.slides and resumable and not window:
            if record := self._use(Address(resumable, _key(keys, resumable - 1), True), stamp):
                window = Run(record, range(resumable, resumable + 1))
            else:
                resumable -= 1
        # With cuts at fixed places, a sequence that is written again takes the place of its old records.
        step = self._run_blocks
        cuts = range(end - end % step, total, step) if end < total else ()
        lacking = [range(max(end, cut), min(total, cut + step)) for cut in cuts]
        return Found(keys, resumable, runs, window, lacking, self.shape.slides and resumable < total, stamp)

    def read(self, run: Run, blocks: range, into: Sequence[Bytes]) -> bytes | None:
        """Fill `into` with some of a run's blocks, and return their digests. None if they are gone.

        The bytes are unchecked: digest them where they land, and `reject` the run if they differ.
        """
        record = run.record
        if not run.blocks.start <= blocks.start <= blocks.stop <= run.blocks.stop:
            raise IndexError(f"blocks {blocks} are not within the run's {run.blocks}")
        if (size := sum(part.nbytes for part in into)) != len(blocks) * record.block_bytes:
            raise ValueError(f"{size} bytes do not fit {len(blocks)} blocks of {record.block_bytes}")
        first, each = blocks.start - run.blocks.start, len(record.digests) // record.blocks
        if not self._read(record, first * record.block_bytes, into):
            return None
        return record.digests[first * each : (first + len(blocks)) * each]

    def write(self, found: Found, blocks: range, digests: bytes, data: Bytes) -> bool:
        """Store one of `found.lacking`, or its start. After a False, the later ones are of no use.

        The store may keep `data` itself, here and in `write_window`.
        """
        size, (each, odd) = self.shape.nbytes, divmod(len(digests), len(blocks))
        if odd or data.nbytes != len(blocks) * size:
            raise ValueError(
                f"{data.nbytes} bytes and {len(digests)} of digests are not {len(blocks)} blocks"
            )
        start, keys = blocks.start, found.keys[: blocks.stop * KEY_BYTES]
        # Another writer may have come first, with the same start. But what lies behind a gap is written
        # over, since whatever took the head may have damaged that too.
        while not found.written and (record := self._use(Address(start, _key(keys, start)), found.stamp)):
            if (start := start + _common_blocks(record.keys, keys, start)) == blocks.stop:
                return True
        found.written, skipped = True, start - blocks.start
        record = Record(
            Address(start, _key(keys, start)), keys[start * KEY_BYTES :], digests[skipped * each :], size
        )
        return self._write(record, data[skipped * size :] if skipped else data, found.stamp)

    def write_window(self, found: Found, digests: bytes, data: Bytes) -> bool:
        """Store the window after the last of `found.keys`, once its runs are written."""
        key = found.keys[-KEY_BYTES:]
        address = Address(len(found.keys) // KEY_BYTES, key, True)
        return self._write(Record(address, key, digests, data.nbytes), data, found.stamp)

    def raise_epoch(self, epoch: int) -> None:
        """Routers change every salt once a worker has computed wrongly. A restart must not undo that."""
        self.epoch = max(self.epoch, epoch)

    def survey(self) -> None:  # noqa: B027
        """Catch up with what others have done to the store. Call it about once a second, on one thread."""

    @abstractmethod
    def reject(self, run: Run) -> None:
        """Remove, log and count a run whose pages did not match their digests."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _use(self, address: Address, stamp: int) -> Record | None: ...

    @abstractmethod
    def _read(self, record: Record, offset: int, into: Sequence[Bytes]) -> bool: ...

    @abstractmethod
    def _write(self, record: Record, data: Bytes, stamp: int) -> bool:
        """Only records that were last used before `stamp` make room for it."""


def _key(keys: bytes, index: int) -> bytes:
    return keys[index * KEY_BYTES : (index + 1) * KEY_BYTES]


def _common_blocks(stored: bytes, keys: bytes, start: int) -> int:
    """A key stands for all the blocks before it too, so those that match come first."""
    low, high = 1, min(len(stored), len(keys) - start * KEY_BYTES) // KEY_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if _key(stored, middle - 1) == _key(keys, start + middle - 1):
            low = middle
        else:
            high = middle - 1
    return low
