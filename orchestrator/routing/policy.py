"""The choice of workers for a request: by cached prefix, load and room together.

A decision looks at a few workers, however many there are: the least loaded, those with the longest hits, and
the one that the request's session had last.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from orchestrator.routing.cache_index import CacheIndex
from orchestrator.routing.room import Candidate, Ticket, much_longer
from orchestrator.routing.short_hashes import ShortHashes
from orchestrator.routing.tier_index import TierIndex, with_tiers
from workers.api.status import WorkerStatus

MAX_SOURCES = 3
MAX_SESSIONS = 1 << 16
LOAD_TOKENS = {"decode": 32, "prefill": 256}
"""How many cached tokens make up for one more sequence on a worker."""
SESSION_TOKENS = 128
"""What a session's last worker is taken to have cached beyond its last short hash."""
OVERLOAD = 4
"""A worker with this many sequences above twice the lightest load is overloaded: no hit makes up for that."""
BURST = 16
"""So many of a worker's load do not count for a request that shares a cold prefix on its way there."""
WAIT_TOKENS = 2048
"""How many cached tokens make up for a wait for room, and again for each request that waits there first."""
_HOLDERS = 4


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
    tokens: int = 0
    """Those that must be cached or computed before its next output."""
    max_sources: int = MAX_SOURCES
    ticket: Ticket = field(default_factory=Ticket)
    is_move: bool = False
    """It runs on a leaving worker, and stays there until another has a place for it at once."""
    waiting: Mapping[str, int] = field(default_factory=dict)
    """How many requests ahead of it wait for each worker."""
    kept_free: Collection[str] = ()
    """Decode workers that have no room for it, whatever their load."""
    source_kinds: Collection[tuple[str, int]] = ()
    """The prefill pool's `kinds`, for decode workers that need a handoff."""

    def fits(self, status: WorkerStatus) -> bool:
        return (
            status.max_length >= self.length
            and (self.begun_on is None or status.can_continue(self.begun_on))
            and self.fingerprint in (None, status.fingerprint)
            and (self.among is None or status.id in self.among)
            and self.features <= status.features
            and (not status.needs_handoff or self._has_source_for(status))
        )

    def _has_source_for(self, status: WorkerStatus) -> bool:
        return any(pages == status.fingerprint and most >= self.length for pages, most in self.source_kinds)


@dataclass(frozen=True, slots=True)
class Route:
    decode: str
    sources: tuple[str, ...]
    """Prefill workers, best first. With none, the decode worker computes the prompt."""
    computed_on: str = field(default="", compare=False)
    tokens: int = field(default=0, compare=False)
    """The worker that is expected to compute the prompt, and how much of it."""
    waits_for: str | None = None
    """One of these workers that has no room yet."""
    room_elsewhere: bool = field(default=False, compare=False)
    """Requests behind it may have room: it waits for its prefix, or for one of the few workers that fit."""
    leader: Ticket | None = field(default=None, compare=False)
    """The request on the decode worker whose cold prefix it shares."""


class Cost(NamedTuple):
    avoided: bool
    late: bool
    slow: bool
    overloaded: bool
    tokens: int
    load: int
    worker: str


class Option(NamedTuple):
    cost: Cost
    candidate: Candidate
    lacking: int
    room: bool
    leader: Ticket | None

    @property
    def is_open(self) -> bool:
        """It has room, and is no last resort for all requests."""
        return self.room and not (self.cost.late or self.cost.slow or self.cost.overloaded)


class WorkerPool:
    """The workers of one role that take requests."""

    def __init__(self, load_tokens: int) -> None:
        self.members: dict[str, Candidate] = {}
        self.kinds: Counter[tuple[str, int]] = Counter()
        """The members, by fingerprint and `max_length`."""
        self.cache = CacheIndex()
        self.tiers = TierIndex()
        self._load_tokens = load_tokens
        self._by_load: list[tuple[bool, bool, bool, int, str]] = []
        self._sessions: OrderedDict[int, str] = OrderedDict()

    def add(self, candidate: Candidate) -> None:
        self.members[candidate.status.id] = candidate
        self.kinds[candidate.status.fingerprint, candidate.status.max_length] += 1
        insort(self._by_load, candidate.rank)

    def discard(self, worker: str) -> None:
        if candidate := self.members.pop(worker, None):
            kind = candidate.status.fingerprint, candidate.status.max_length
            self.kinds[kind] -= 1
            if not self.kinds[kind]:
                del self.kinds[kind]
            del self._by_load[bisect_left(self._by_load, candidate.rank)]

    def best(self, query: RouteQuery, count: int, has_room: Callable[[Candidate, int], bool]) -> list[Option]:
        """At least `count` if as many fit, best first. `has_room` is asked with the tokens to wait for.

        Ties always fall the same way, so that a quiet deployment keeps hitting one cache.
        """
        members = self.members
        fit = (worker for *_, worker in self._by_load if query.fits(members[worker].status))
        lightest = list(islice(fit, count + len(query.avoid)))
        if not lightest:
            return []
        overload = 2 * members[min(lightest, key=query.avoid.__contains__)].load + OVERLOAD
        last = None if query.session is None else self._sessions.get(query.session)
        hits = self.cache.hits(query.hashes, [*lightest, last] if last else lightest, _HOLDERS)
        tier_hits = self.tiers.hits(query.hashes, hits, _HOLDERS)
        for holders in tier_hits.values():
            hits |= {worker: 0 for worker in holders if worker not in hits}

        def option(each: Candidate) -> Option:
            worker = each.status.id
            hit, loading = with_tiers(each.status, hits[worker], tier_hits)
            lacking = max(0, query.tokens - hit)
            leader = each.leader_for(query.hashes)
            room = has_room(each, lacking + (leader.tokens if leader else 0))
            load = max(0, each.load - BURST) if leader else each.load
            tokens = (load and load * self._load_tokens + each.delay(lacking)) - hit + loading
            tokens += _wait_tokens(query, worker) * (not room) - SESSION_TOKENS * (worker == last)
            cost = Cost(
                worker in query.avoid, each.late, each.slow, load >= overload, tokens, each.load, worker
            )
            return Option(cost, each, lacking, room, leader)

        found = [each for worker in hits if (each := members.get(worker)) and query.fits(each.status)]
        return sorted(map(option, found), key=attrgetter("cost"))

    def longest_hit(self, hashes: ShortHashes) -> int:
        found = [self.cache.hits(hashes, (), 1), *self.tiers.hits(hashes, (), 1).values()]
        return max((hit for hits in found for hit in hits.values()), default=0)

    def has_place_for_others(self, query: RouteQuery) -> bool:
        """Whether the lightest worker has a free place, but does not fit this request."""
        lightest = self.members[self._by_load[0][-1]]
        return lightest.has_free_place and not query.fits(lightest.status)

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
        if pool := self.pools.get(status.role):
            if status.cache:
                pool.cache.hear(status.id, status.cache)
            pool.tiers.hear(status.id, status.tier_events)

    def forget(self, worker: str) -> None:
        for pool in self.pools.values():
            pool.discard(worker)
            pool.cache.forget(worker)
            pool.tiers.forget(worker)

    @property
    def can_serve(self) -> bool:
        """Whether some decode worker can take a prompt, by itself or from a prefill worker."""
        query = RouteQuery(0, source_kinds=self.prefill.kinds)
        return any(query.fits(each.status) for each in self.decode.members.values())

    @property
    def max_length(self) -> int:
        """Needs a decode worker. One that needs a handoff can resume only what its sources can hold."""
        needs_handoff = next(iter(self.decode.members.values())).status.needs_handoff
        return min(most for _, most in (*self.decode.kinds, *(self.prefill.kinds if needs_handoff else ())))

    def uncached(self, query: RouteQuery) -> int:
        """The tokens that no worker is known to have."""
        return max(0, query.tokens - max(pool.longest_hit(query.hashes) for pool in self.pools.values()))

    def route(self, query: RouteQuery) -> Route | None:
        """The best workers that can hold the request and exchange pages. They may have no room yet."""

        def can_decode(each: Candidate, lacking: int) -> bool:
            if query.is_move:
                return each.has_free_place
            return each.status.id not in query.kept_free and each.can_decode(query.ticket, lacking)

        query = replace(query, source_kinds=self.prefill.kinds)
        routes, options = [], self.decode.best(query, 2, can_decode)
        for decode in options[:2]:
            route, cost = self._with_sources(query, decode), decode.cost
            if decode.room and route.waits_for:
                cost = cost._replace(tokens=cost.tokens + _wait_tokens(query, route.waits_for))
            routes.append((cost, route))
            if not route.waits_for:
                break
        if not routes:
            return None
        route = min(routes, key=itemgetter(0))[1]
        if not route.waits_for or route.room_elsewhere:
            return route
        # Of a worker that has a place and was tried, the route tells whether its prompt could be computed.
        tried = options[: len(routes)]
        elsewhere = (
            (tried[-1].is_open and not routes[-1][1].waits_for)
            or (not any(each.room for each in tried) and any(each.is_open for each in options))
            or self.decode.has_place_for_others(query)
        )
        return replace(route, room_elsewhere=elsewhere)

    def _with_sources(self, query: RouteQuery, decode: Option) -> Route:
        status, ticket = decode.candidate.status, query.ticket
        led = decode.leader.tokens if decode.leader else 0

        def can_compute(each: Candidate, lacking: int) -> bool:
            # A source fetches what only the decode worker has.
            return each.can_compute(ticket, min(lacking, decode.lacking), status.id)

        wanted = replace(
            query, begun_on=None, fingerprint=status.fingerprint, among=None, features=frozenset()
        )
        most = max(query.max_sources, status.needs_handoff)
        sources = self.prefill.best(wanted, most, can_compute) if most else []
        # The decode worker may still ask a source, since it knows its cache better.
        hands_off = sources and (status.needs_handoff or decode.lacking >= status.min_handoff_tokens)
        computing = sources[0] if hands_off else decode
        waits_for = None
        if not decode.room:
            waits_for = status.id
        elif not (query.is_move or can_compute(computing.candidate, computing.lacking)):
            waits_for = computing.cost.worker
        return Route(
            status.id,
            tuple(source.cost.worker for source in sources[:most]),
            computing.cost.worker,
            min(decode.lacking, computing.lacking),
            waits_for,
            room_elsewhere=much_longer(led, decode.lacking)
            or (decode.room and computing is not decode and any(source.is_open for source in sources)),
            leader=decode.leader,
        )

    def note(self, route: Route, query: RouteQuery) -> None:
        """Remember where a request went, for those that share its prefix or its session."""
        decode = self.decode.members.get(route.decode)
        if not (decode and decode.status.needs_handoff):
            self.decode.note(route.decode, query)
        if route.sources:
            self.prefill.note(route.sources[0], query)


def _wait_tokens(query: RouteQuery, worker: str) -> int:
    return WAIT_TOKENS * (1 + query.waiting.get(worker, 0))
