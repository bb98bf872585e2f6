"""Which workers of a pool have which prefixes cached, as far as a router can tell."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

from orchestrator.routing.short_hashes import ShortHashes
from workers.api.cache_events import CacheEvents

MAX_HASHES = 1 << 18
"""For a pool, in equal parts for its workers."""
GUESS_REPORTS = 30
"""A guess that this many reports have not confirmed was wrong."""


@dataclass
class _Cache:
    hashes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """Least recently used first."""
    guesses: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The short hashes that no report has confirmed, each with the number of reports before it."""
    reports: int = 0


class CacheIndex:
    def __init__(self, capacity: int = MAX_HASHES) -> None:
        self._capacity = capacity
        self._caches: dict[str, _Cache] = {}
        self._holders: dict[int, dict[str, None]] = {}

    def __len__(self) -> int:
        return sum(len(cache.hashes) for cache in self._caches.values())

    def hear(self, worker: str, events: CacheEvents) -> None:
        if events.reset:
            self.forget(worker)
        cache = self._caches.setdefault(worker, _Cache())
        cache.reports += 1
        for short_hash in events.evicted:
            self._drop(worker, cache, short_hash)
        for short_hash in events.stored:
            cache.guesses.pop(short_hash, None)
        self._add(worker, cache, events.stored)
        while (
            cache.guesses
            and cache.guesses[short_hash := next(iter(cache.guesses))] + GUESS_REPORTS <= cache.reports
        ):
            self._drop(worker, cache, short_hash)

    def guess(self, worker: str, hashes: ShortHashes) -> None:
        """A prompt is on its way to a worker. The next may come before that worker's report does."""
        cache = self._caches.setdefault(worker, _Cache())
        cache.guesses.update(
            (short_hash, cache.reports) for _, short_hash in hashes if short_hash not in cache.hashes
        )
        self._add(worker, cache, (short_hash for _, short_hash in hashes))

    def forget(self, worker: str) -> None:
        if cache := self._caches.pop(worker, None):
            for short_hash in list(cache.hashes):
                self._drop(worker, cache, short_hash)

    def hits(self, hashes: ShortHashes, workers: Collection[str], more: int) -> dict[str, int]:
        """The cached length on each of `workers`, and on up to `more` of those that have the most."""
        hits, unknown = dict.fromkeys(workers, 0), dict.fromkeys(workers)
        for length, short_hash in reversed(hashes):
            if holders := self._holders.get(short_hash):
                # However popular the prefix, only a few of its holders are looked at.
                found = [
                    *(worker for worker in unknown if worker in holders),
                    *islice(reversed(holders), more),
                ]
                for worker in found:
                    if worker not in hits:
                        more -= 1
                    hits[worker] = hits.get(worker) or length
                    unknown.pop(worker, None)
                if not unknown and not more:
                    break
        return hits

    def _add(self, worker: str, cache: _Cache, hashes: Iterable[int]) -> None:
        for short_hash in hashes:
            self._holders.setdefault(short_hash, {})[worker] = cache.hashes[short_hash] = None
            cache.hashes.move_to_end(short_hash)
        while len(cache.hashes) > self._capacity // len(self._caches):
            self._drop(worker, cache, next(iter(cache.hashes)))

    def _drop(self, worker: str, cache: _Cache, short_hash: int) -> None:
        if short_hash in cache.hashes:
            del cache.hashes[short_hash], self._holders[short_hash][worker]
            cache.guesses.pop(short_hash, None)
            if not self._holders[short_hash]:
                del self._holders[short_hash]
