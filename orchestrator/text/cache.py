"""A cache of what was worked out from callers' text, kept apart by tenant."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_ENTRY_BYTES = 250
"""What the cache's own table spends on an entry."""


class TenantCache(Generic[K, V]):
    """Keeps the most recently used entries. Safe to share between threads.

    A hit is quicker than a miss, so an entry that tenants shared would tell one what another has sent.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = capacity_bytes
        self._largest = capacity_bytes // 4
        self._entries: OrderedDict[tuple[str, K], tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, tenant: str, key: K) -> V | None:
        with self._lock:
            if (entry := self._entries.get((tenant, key))) is None:
                return None
            self._entries.move_to_end((tenant, key))
            return entry[0]

    def put(self, tenant: str, key: K, value: V, size: int) -> None:
        """`size` is the bytes of the key and the value together."""
        size += _ENTRY_BYTES
        with self._lock:
            if size > self._largest or (tenant, key) in self._entries:
                return
            self._entries[tenant, key] = value, size
            self._free_bytes -= size
            while self._free_bytes < 0:
                _, (_, freed) = self._entries.popitem(last=False)
                self._free_bytes += freed
