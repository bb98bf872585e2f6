"""Which workers of a pool have which prefixes cached, as far as a router can tell."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

from orchestrator.routing.marks import Marks
from workers.api.cache_events import CacheEvents

MAX_MARKS = 1 << 18
"""For a pool, in equal parts for its workers."""
GUESS_REPORTS = 30
"""A guess that this many reports have not confirmed was wrong."""


@dataclass
class _Cache:
    marks: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """Least recently used first."""
    guesses: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The marks that no report has confirmed, each with the number of reports before it."""
    reports: int = 0


class CacheIndex:
    def __init__(self, capacity: int = MAX_MARKS) -> None:
        self._capacity = capacity
        self._caches: dict[str, _Cache] = {}
        self._holders: dict[int, dict[str, None]] = {}

    def __len__(self) -> int:
        return sum(len(cache.marks) for cache in self._caches.values())

    def hear(self, worker: str, events: CacheEvents) -> None:
        if events.reset:
            self.forget(worker)
        cache = self._caches.setdefault(worker, _Cache())
        cache.reports += 1
        for mark in events.evicted:
            self._drop(worker, cache, mark)
        for mark in events.stored:
            cache.guesses.pop(mark, None)
        self._add(worker, cache, events.stored)
        while (
            cache.guesses
            and cache.guesses[mark := next(iter(cache.guesses))] + GUESS_REPORTS <= cache.reports
        ):
            self._drop(worker, cache, mark)

    def guess(self, worker: str, marks: Marks) -> None:
        """A prompt is on its way to a worker. The next may come before that worker's report does."""
        cache = self._caches.setdefault(worker, _Cache())
        cache.guesses.update((mark, cache.reports) for _, mark in marks if mark not in cache.marks)
        self._add(worker, cache, (mark for _, mark in marks))

    def forget(self, worker: str) -> None:
        if cache := self._caches.pop(worker, None):
            for mark in list(cache.marks):
                self._drop(worker, cache, mark)

    def hits(self, marks: Marks, workers: Collection[str], more: int) -> dict[str, int]:
        """The cached length on each of `workers`, and on up to `more` of those that have the most."""
        hits, unknown = dict.fromkeys(workers, 0), dict.fromkeys(workers)
        for length, mark in reversed(marks):
            if holders := self._holders.get(mark):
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

    def _add(self, worker: str, cache: _Cache, marks: Iterable[int]) -> None:
        for mark in marks:
            self._holders.setdefault(mark, {})[worker] = cache.marks[mark] = None
            cache.marks.move_to_end(mark)
        while len(cache.marks) > self._capacity // len(self._caches):
            self._drop(worker, cache, next(iter(cache.marks)))

    def _drop(self, worker: str, cache: _Cache, mark: int) -> None:
        if mark in cache.marks:
            del cache.marks[mark], self._holders[mark][worker]
            cache.guesses.pop(mark, None)
            if not self._holders[mark]:
                del self._holders[mark]
