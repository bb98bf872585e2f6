"""The choice of workers for a request: by cached prefix and load together.

A decision looks at a few workers, however many there are: the least loaded, those with the longest hits, and
the one that the request's session had last.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import islice

from orchestrator.routing.cache_index import CacheIndex
from orchestrator.routing.marks import Marks
from workers.api.status import WorkerStatus

MAX_SOURCES = 3
MAX_SESSIONS = 1 << 16
LOAD_TOKENS = {"decode": 32, "prefill": 256}
"""How many cached tokens make up for one more sequence on a worker."""
SESSION_TOKENS = 128
"""What a session's last worker is taken to have cached beyond its last mark."""
CROWD = 4
"""A worker with this many sequences above twice the lightest load is crowded: no hit makes up for that."""
_HOLDERS = 4


@dataclass(frozen=True, slots=True)
class Candidate:
    status: WorkerStatus
    load: int
    """Sequences running or waiting there."""
    late: bool = False
    """It did not answer its last probe in time."""

    @property
    def place(self) -> tuple[bool, int, str]:
        return self.late, self.load, self.status.id


@dataclass(frozen=True, slots=True)
class Need:
    length: int
    """The tokens that a worker must have room for."""
    marks: Marks = ()
    session: int | None = None
    avoid: Collection[str] = ()
    """Workers of last resort."""
    fingerprint: str | None = None
    among: Collection[str] | None = None
    """If set, the only decode workers that will do."""

    def fits(self, status: WorkerStatus) -> bool:
        return (
            status.max_length >= self.length
            and self.fingerprint in (None, status.fingerprint)
            and (self.among is None or status.id in self.among)
        )


@dataclass(frozen=True, slots=True)
class Route:
    decode: str
    sources: tuple[str, ...]
    """Prefill workers, best first. With none, the decode worker computes the prompt."""


def takes_requests(status: WorkerStatus) -> bool:
    return status.healthy and not status.draining


class Pool:
    """The workers of one role that take requests."""

    def __init__(self, load_tokens: int) -> None:
        self.members: dict[str, Candidate] = {}
        self.max_lengths: Counter[int] = Counter()
        self.cache = CacheIndex()
        self._load_tokens = load_tokens
        self._by_load: list[tuple[bool, int, str]] = []
        self._sessions: OrderedDict[int, str] = OrderedDict()

    def add(self, candidate: Candidate) -> None:
        self.members[candidate.status.id] = candidate
        self.max_lengths[candidate.status.max_length] += 1
        insort(self._by_load, candidate.place)

    def discard(self, worker: str) -> None:
        if candidate := self.members.pop(worker, None):
            self.max_lengths[length := candidate.status.max_length] -= 1
            if not self.max_lengths[length]:
                del self.max_lengths[length]
            del self._by_load[bisect_left(self._by_load, candidate.place)]

    def best(self, need: Need, count: int) -> list[WorkerStatus]:
        """Ties always fall the same way, so that a quiet deployment keeps hitting one cache."""
        members = self.members
        fit = (worker for _, _, worker in self._by_load if need.fits(members[worker].status))
        lightest = list(islice(fit, count + len(need.avoid)))
        if not lightest:
            return []
        crowd = 2 * members[min(lightest, key=need.avoid.__contains__)].load + CROWD
        last = None if need.session is None else self._sessions.get(need.session)
        hits = self.cache.hits(need.marks, [*lightest, last] if last else lightest, _HOLDERS)

        def cost(each: Candidate) -> tuple[bool, bool, bool, int, str]:
            worker = each.status.id
            tokens = each.load * self._load_tokens - hits[worker] - SESSION_TOKENS * (worker == last)
            return worker in need.avoid, each.late, each.load >= crowd, tokens, worker

        found = [each for worker in hits if (each := members.get(worker)) and need.fits(each.status)]
        return [each.status for each in sorted(found, key=cost)[:count]]

    def note(self, worker: str, need: Need) -> None:
        self.cache.guess(worker, need.marks)
        if need.session is not None:
            self._sessions[need.session] = worker
            self._sessions.move_to_end(need.session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)


class Fleet:
    def __init__(self) -> None:
        self.pools = {role: Pool(tokens) for role, tokens in LOAD_TOKENS.items()}
        self.decode, self.prefill = self.pools["decode"], self.pools["prefill"]

    def update(self, worker: str, candidate: Candidate | None) -> None:
        """None, while a worker takes no requests."""
        for role, pool in self.pools.items():
            pool.discard(worker)
            if candidate and candidate.status.role == role:
                pool.add(candidate)

    def hear(self, status: WorkerStatus) -> None:
        if status.cache and (pool := self.pools.get(status.role)):
            pool.cache.hear(status.id, status.cache)

    def forget(self, worker: str) -> None:
        for pool in self.pools.values():
            pool.discard(worker)
            pool.cache.forget(worker)

    def route(self, need: Need) -> Route | None:
        """Workers that can hold the request and exchange pages."""
        for decode in self.decode.best(need, 1):
            sources = self.prefill.best(
                replace(need, fingerprint=decode.fingerprint, among=None), MAX_SOURCES
            )
            return Route(decode.id, tuple(source.id for source in sources))
        return None

    def note(self, route: Route, need: Need) -> None:
        """Remember where a request went, for those that share its prefix or its session."""
        self.decode.note(route.decode, need)
        if route.sources:
            self.prefill.note(route.sources[0], need)
