"""How a worker tells routers what it has cached. A *short hash* names a prefix, salt included, in 64 bits.

Short hashes only steer requests. A wrong one costs only time, since workers look pages up by full hashes.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

MAX_EVENTS = 1 << 14
"""In a journal, and so in one report."""


def hash_spacing(length: int) -> int:
    """A prefix has a short hash if its length is a multiple of this. Long prompts need less precision."""
    return 64 if length < 4096 else 256


def shorten(prefix_hash: bytes) -> int:
    return int.from_bytes(prefix_hash[:8], "little")


@dataclass(frozen=True)
class CacheEvents:
    cursor: int
    """What to ask with, next time."""
    stored: Sequence[int] = ()
    evicted: Sequence[int] = ()
    reset: bool = False
    """The reader has missed events. It must forget what it knew; `stored` has the newest short hashes."""


class Journal:
    """Keeps nothing for its readers, so any number of routers can follow it."""

    def __init__(self) -> None:
        self._cached: dict[int, None] = {}
        self._changed: deque[int] = deque(maxlen=MAX_EVENTS)
        self._cursor = 0

    def store(self, prefix_hash: bytes, length: int) -> None:
        if length % hash_spacing(length) == 0 and (short_hash := shorten(prefix_hash)) not in self._cached:
            self._cached[short_hash] = None
            self._note(short_hash)

    def evict(self, prefix_hash: bytes) -> None:
        if (short_hash := shorten(prefix_hash)) in self._cached:
            del self._cached[short_hash]
            self._note(short_hash)

    def since(self, cursor: int) -> CacheEvents:
        """The present state of each short hash that has changed, oldest first."""
        if not 0 <= (count := self._cursor - cursor) <= len(self._changed):
            return CacheEvents(self._cursor, [*islice(reversed(self._cached), MAX_EVENTS)][::-1], reset=True)
        changed = dict.fromkeys([*islice(reversed(self._changed), count)][::-1])
        stored = [short_hash for short_hash in changed if short_hash in self._cached]
        return CacheEvents(
            self._cursor, stored, [short_hash for short_hash in changed if short_hash not in self._cached]
        )

    def _note(self, short_hash: int) -> None:
        self._changed.append(short_hash)
        self._cursor += 1
