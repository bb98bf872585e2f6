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
from orchestrator.routing.short_hashes import ShortHashes
from workers.api.status import WorkerStatus

MAX_SOURCES = 3
MAX_SESSIONS = 1 << 16
LOAD_TOKENS = {"decode": 32, "prefill": 256}
"""How many cached tokens make up for one more sequence on a worker."""
SESSION_TOKENS = 128
"""What a session's last worker is taken to have cached beyond its last short hash."""
OVERLOAD = 4
"""A worker with this many sequences above twice the lightest load is overloaded: no hit makes up for that."""
_HOLDERS = 4


@dataclass(frozen=True, slots=True)
class Candidate:
    status: WorkerStatus
    load: int
    """Sequences running or waiting there."""
    late: bool = False
    """It did not answer its last poll in time."""
    slow: bool = False

    @property
    def rank(self) -> tuple[bool, bool, int, str]:
        return self.late, self.slow, self.load, self.status.id


@dataclass(frozen=True, slots=True)
class RouteQuery:
    length: int
    """The tokens that a worker must be able to hold."""
    hashes: ShortHashes = ()
    session: int | None = None
    avoid: Collection[str] = ()
    """Workers of last resort."""
    begun_on: WorkerStatus | None = None
    """The worker whose answer is to be continued."""
    among: Collection[str] | None = None
    """If set, the only decode workers that will do."""
    features: frozenset[str] = frozenset()
    """Those that the decode worker must have."""
    fingerprint: str | None = None
    """That of the pages wanted of a source."""

    def fits(self, status: WorkerStatus) -> bool:
        return (
            status.max_length >= self.length
            and (self.begun_on is None or status.can_continue(self.begun_on))
            and self.fingerprint in (None, status.fingerprint)
            and (self.among is None or status.id in self.among)
            and self.features <= status.features
        )


@dataclass(frozen=True, slots=True)
class Route:
    decode: str
    sources: tuple[str, ...]
    """Prefill workers, best first. With none, the decode worker computes the prompt."""


class WorkerPool:
    """The workers of one role that take requests."""

    def __init__(self, load_tokens: int) -> None:
        self.members: dict[str, Candidate] = {}
        self.max_lengths: Counter[int] = Counter()
        self.cache = CacheIndex()
        self._load_tokens = load_tokens
        self._by_load: list[tuple[bool, bool, int, str]] = []
        self._sessions: OrderedDict[int, str] = OrderedDict()

    def add(self, candidate: Candidate) -> None:
        self.members[candidate.status.id] = candidate
        self.max_lengths[candidate.status.max_length] += 1
        insort(self._by_load, candidate.rank)

    def discard(self, worker: str) -> None:
        if candidate := self.members.pop(worker, None):
            self.max_lengths[length := candidate.status.max_length] -= 1
            if not self.max_lengths[length]:
                del self.max_lengths[length]
            del self._by_load[bisect_left(self._by_load, candidate.rank)]

    def best(self, query: RouteQuery, count: int) -> list[WorkerStatus]:
        """Ties always fall the same way, so that a quiet deployment keeps hitting one cache."""
        members = self.members
        fit = (worker for _, _, _, worker in self._by_load if query.fits(members[worker].status))
        lightest = list(islice(fit, count + len(query.avoid)))
        if not lightest:
            return []
        overload = 2 * members[min(lightest, key=query.avoid.__contains__)].load + OVERLOAD
        last = None if query.session is None else self._sessions.get(query.session)
        hits = self.cache.hits(query.hashes, [*lightest, last] if last else lightest, _HOLDERS)

        def cost(each: Candidate) -> tuple[bool, bool, bool, bool, int, str]:
            worker = each.status.id
            tokens = each.load * self._load_tokens - hits[worker] - SESSION_TOKENS * (worker == last)
            return worker in query.avoid, each.late, each.slow, each.load >= overload, tokens, worker

        found = [each for worker in hits if (each := members.get(worker)) and query.fits(each.status)]
        return [each.status for each in sorted(found, key=cost)[:count]]

    def note(self, worker: str, query: RouteQuery) -> None:
        self.cache.guess(worker, query.hashes)
        if query.session is not None:
            self._sessions[query.session] = worker
            self._sessions.move_to_end(query.session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)


class RoutingPolicy:
    def __init__(self) -> None:
        self.pools = {role: WorkerPool(tokens) for role, tokens in LOAD_TOKENS.items()}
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

    def route(self, query: RouteQuery) -> Route | None:
        """Workers that can hold the request and exchange pages."""
        for decode in self.decode.best(query, 1):
            sources = self.prefill.best(
                replace(
                    query, begun_on=None, fingerprint=decode.fingerprint, among=None, features=frozenset()
                ),
                MAX_SOURCES,
            )
            return Route(decode.id, tuple(source.id for source in sources))
        return None

    def note(self, route: Route, query: RouteQuery) -> None:
        """Remember where a request went, for those that share its prefix or its session."""
        self.decode.note(route.decode, query)
        if route.sources:
            self.prefill.note(route.sources[0], query)
