"""The tier in a worker's own memory."""

import heapq
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transfer.tiers.counters import Fault
from transfer.tiers.store import Address, BlockShape, Bytes, Record, Run, TierStore

_OVERHEAD_BYTES = 1024
"""Python's objects for one record."""


@dataclass
class _Entry:
    record: Record
    """Its handle is the bytes, so that a load outlasts their eviction."""
    stamp: int
    size: int
    serial: int


class HostStore(TierStore):
    name = "host"

    def __init__(self, shape: BlockShape, limit: int) -> None:
        super().__init__(shape, limit)
        self._lock = threading.Lock()
        self._entries: dict[Address, _Entry] = {}
        self._oldest: list[tuple[int, int, int, Address]] = []
        """A heap of stamp, negated start, serial and address. A stamp is corrected when it comes up."""
        self._serials = itertools.count()
        self._used = 0

    @property
    def used(self) -> int:
        return self._used

    def reject(self, run: Run) -> None:
        with self._lock:
            entry = self._entries.get(run.record.address)
            if entry is None or entry.record is not run.record:
                return
            self._remove(run.record.address)
        self.counters.fault(
            Fault.DAMAGED,
            "pages no longer match their digests, and will be computed again. If it recurs, test the memory",
        )

    def close(self) -> None:
        with self._lock:
            self._entries, self._oldest, self._used = {}, [], 0

    def _use(self, address: Address, stamp: int) -> Record | None:
        with self._lock:
            if entry := self._entries.get(address):
                entry.stamp = max(entry.stamp, stamp)
            return entry.record if entry else None

    def _read(self, record: Record, offset: int, into: Sequence[Bytes]) -> bool:
        for part in into:
            part[:] = record.handle[offset : (offset := offset + len(part))]
        return True

    def _write(self, record: Record, data: Bytes, stamp: int) -> bool:
        size = data.nbytes + len(record.keys) + len(record.digests) + _OVERHEAD_BYTES
        if size > self.limit:
            return False
        # A view would keep more memory alive than it counts for.
        owned = data if data.flags.owndata else data.copy()
        entry = _Entry(replace(record, handle=owned), stamp, size, next(self._serials))
        with self._lock:
            if record.address in self._entries:
                self._remove(record.address)
            if not self._make_room(size, stamp):
                return False
            self._entries[record.address] = entry
            self._used += size
            self._queue(entry)
            self.on_change(record.address, record.keys)
        return True

    def _make_room(self, size: int, stamp: int) -> bool:
        while self._used + size > self.limit:
            if self._oldest[0][0] >= stamp:
                return False
            queued, _, serial, address = heapq.heappop(self._oldest)
            if (entry := self._entries.get(address)) and entry.serial == serial:
                if entry.stamp == queued:
                    self._remove(address)
                else:
                    self._queue(entry)
        return True

    def _queue(self, entry: _Entry) -> None:
        address = entry.record.address
        heapq.heappush(self._oldest, (entry.stamp, -address.start, entry.serial, address))

    def _remove(self, address: Address) -> None:
        self._used -= self._entries.pop(address).size
        self.on_change(address, None)
