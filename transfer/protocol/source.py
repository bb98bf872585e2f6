"""The source's side of the handoff, as a state machine: events in, commands out; no I/O and no clock."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from transfer.pages.layout import Layout, Plane
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Pins, Progress
from transfer.protocol.handshake import Greeting
from transfer.protocol.messages import Abort, Cause, Commit, Confirm, LeaseId, Offer, Open, ToSink, ToSource
from transfer.protocol.offer_digests import Contents, offer_digests
from transfer.protocol.shares import Shares
from transfer.protocol.states import LEASE, LeaseState

_SMALL_OFFER_BYTES, _LARGE_OFFER_BYTES = 8 << 20, 32 << 20


@dataclass(frozen=True, slots=True)
class Compute:
    """Start a job; report with `computed`, or `abort` if it fails."""

    lease: LeaseId
    prefix: Prefix
    priority: int
    next_token: int | None
    sampling: bytes


@dataclass(frozen=True, slots=True)
class StopComputing:
    lease: LeaseId


@dataclass(frozen=True, slots=True)
class Seal:
    """Fence the writes queued so far. After that, digest each offer's pages and report with `sealed`."""

    lease: LeaseId
    offers: Sequence[Offer]
    length: int


Command = Compute | StopComputing | Seal | ToSink
"""A message is a command to send it."""


@dataclass
class _Lease:
    prefix: Prefix
    priority: int
    tenant: str
    unpinned: dict[str, list[int]]
    """The wanted indexes that have no offer yet."""
    weight: float
    next_token: int | None
    sampling: bytes
    state: LeaseState = LEASE.first
    cached_tokens: int = 0
    offers: list[Offer] = field(default_factory=list)
    sealing: dict[int, int] = field(default_factory=dict)
    """The offers that are pinned but not yet sent: for each number, the length that was then computed."""

    def enter(self, state: LeaseState) -> None:
        self.state = LEASE.take(self.state, state)

    def pinned(self) -> dict[str, list[int]]:
        """The pages of all offers, by plane, in the sequence's order."""
        pages: dict[str, list[int]] = {}
        for offer in self.offers:
            pages.setdefault(offer.plane, []).extend(offer.pages)
        return pages


@dataclass
class _History:
    """Which of one sink's serials have been used: all below `floor`, and those in `used`."""

    floor: int = 0
    used: set[int] = field(default_factory=set)

    def claim(self, serial: int, oldest_open: int) -> bool:
        if oldest_open > self.floor:
            self.floor = oldest_open
            self.used = {s for s in self.used if s >= oldest_open}
        fresh = serial >= self.floor and serial not in self.used
        if fresh:
            self.used.add(serial)
        return fresh


def offer_runs(count: int, page_bytes: int) -> Iterator[slice]:
    """Splits so many pages into offers, which get smaller toward the end.

    Each offer costs the sink's event loop about the same, so they should be few. But nothing overlaps the
    check of the last one. A third of what is left is about checked by the time that the next has been read.
    """
    small, large = (max(1, size // page_bytes) for size in (_SMALL_OFFER_BYTES, _LARGE_OFFER_BYTES))
    start = 0
    while start < count:
        end = start + min(max((count - start) // 3, small), large)
        yield slice(start, end)
        start = end


class Source:
    """All of a worker's leases. Messages may be lost, repeated or late; so may the reports on commands."""

    def __init__(self, me: Greeting, layout: Layout, pins: Mapping[str, Pins], peer_share: float) -> None:
        self._incarnation = me.incarnation
        self._versions = me.versions
        self._fingerprint = me.fingerprint_hash
        self._layout = layout
        self._pins = pins
        self._shares = Shares(pins, peer_share)
        self._histories: dict[str, _History] = {}
        self.leases: dict[LeaseId, _Lease] = {}

    def receive(self, message: ToSource) -> list[Command]:
        match message:
            case Open():
                return self._open(message)
            case Commit():
                return self._commit(message)
            case Abort():
                return self._end(message.lease)

    def computed(self, id: LeaseId, progress: Progress) -> list[Command]:
        """Pin the wanted pages that will not change again. They are offered only once sealed (guard 2)."""
        if (lease := self.leases.get(id)) is None or lease.state is not LeaseState.COMPUTING:
            return []
        if last := progress.length >= len(lease.prefix):
            lease.enter(LeaseState.COMPUTED)
        lease.cached_tokens = progress.cached_tokens
        first = len(lease.offers)
        for name, unpinned in lease.unpinned.items():
            plane = self._layout[name]
            count = len(unpinned) if last else self._finished(plane, unpinned, progress.length)
            if not count:
                continue
            indexes = unpinned[:count]
            pages = list(map(progress.tables[name].__getitem__, indexes))
            generations = self._pins[name].pin(pages)
            for number, run in enumerate(offer_runs(count, plane.page_bytes), len(lease.offers)):
                lease.offers.append(Offer(id, number, name, indexes[run], pages[run], generations[run]))
                lease.sealing[number] = progress.length
            del unpinned[:count]
        return [Seal(id, lease.offers[first:], progress.length)] if len(lease.offers) > first else []

    def sealed(self, id: LeaseId, number: int, contents: Contents) -> list[Command]:
        if (lease := self.leases.get(id)) is None or number not in lease.sealing:
            return []
        offer, length = lease.offers[number], lease.sealing.pop(number)
        digests = offer_digests(lease.prefix, length, self._layout[offer.plane], offer.indexes, contents)
        return [replace(offer, digests=digests)]

    def abort(self, id: LeaseId, cause: Cause, detail: str = "") -> list[Command]:
        """End a lease from this side. Safe at any time: a sink uses nothing without a confirmation."""
        return [Abort(id, cause, detail), *self._end(id)] if id in self.leases else []

    def offered(self, id: LeaseId, number: int) -> Offer | None:
        """An offer that has been made and whose lease holds."""
        lease = self.leases.get(id)
        if lease is None or number >= len(lease.offers) or number in lease.sealing:
            return None
        return lease.offers[number]

    @staticmethod
    def _finished(plane: Plane, indexes: Sequence[int], length: int) -> int:
        """How many of `indexes` are final in mid-job. A sliding plane travels once, at the end."""
        return (
            0 if plane.slides else bisect_left(indexes, (length - length % plane.ratio) // plane.page_tokens)
        )

    def _open(self, request: Open) -> list[Command]:
        id = request.lease
        if id in self.leases:
            return []
        if not self._meant_for_me(request):
            return [Abort(id, Cause.MISMATCH, "the source has restarted since the handshake")]
        if not self._first_use(request):
            return [Abort(id, Cause.LAPSED, "the lease has ended")]
        manifest = self._layout.manifest(len(request.tokens))
        wanted = {name: sorted(set(indexes)) for name, indexes in request.wanted.items()}
        if not all(name in manifest and _among(indexes, manifest[name]) for name, indexes in wanted.items()):
            return [Abort(id, Cause.FAILED, "the sink wants pages that are not in the manifest")]
        weight = self._shares.weight({name: len(indexes) for name, indexes in wanted.items()})
        prefix = Prefix(request.tokens, request.salt)
        lease = _Lease(
            prefix, request.priority, request.tenant, wanted, weight, request.next_token, request.sampling
        )
        self.leases[id] = lease
        if not any(wanted.values()):
            lease.enter(LeaseState.EMPTY)
            lease.cached_tokens = len(request.tokens)
        return self._admit(id.sink)

    def _meant_for_me(self, request: Open) -> bool:
        version, source, fingerprint = request.terms
        speaks = self._versions.oldest <= version <= self._versions.newest
        return speaks and source == self._incarnation and fingerprint == self._fingerprint

    def _first_use(self, request: Open) -> bool:
        """An ended lease never revives: it could be given other pages of the same generations."""
        sink, serial = request.lease
        return self._histories.setdefault(sink, _History()).claim(serial, request.oldest_open)

    def _admit(self, sink: str) -> list[Command]:
        """Start a sink's waiting leases while they fit its share: a slow sink cannot use up the pool."""
        commands: list[Command] = []
        waiting = [
            (id, lease)
            for id, lease in self.leases.items()
            if id.sink == sink and lease.state is LeaseState.WAITING
        ]
        for id, lease in _in_turn(waiting):
            if not self._shares.take(sink, id, lease.weight):
                break
            lease.enter(LeaseState.COMPUTING)
            commands.append(Compute(id, lease.prefix, lease.priority, lease.next_token, lease.sampling))
        return commands

    def _commit(self, commit: Commit) -> list[Command]:
        """Confirm only what was pinned from its offer until now (guard 5)."""
        id = commit.lease
        if (lease := self.leases.get(id)) is None:
            return [Abort(id, Cause.LAPSED, "the lease ended before its commit")]
        if lease.sealing or any(lease.unpinned.values()):
            return self.abort(id, Cause.FAILED, "the sink committed before all pages were offered")
        if not self._unchanged(lease, commit):
            return self.abort(id, Cause.LAPSED, "a page changed its generation")
        return [Confirm(id, lease.cached_tokens), *self._end(id, LeaseState.CONFIRMED)]

    def _unchanged(self, lease: _Lease, commit: Commit) -> bool:
        """Pins should make this true. It is checked because an engine may fail to honour them."""
        offered = [offer.generations for offer in lease.offers]
        now = [self._pins[offer.plane].generations(offer.pages) for offer in lease.offers]
        return list(map(list, commit.generations)) == offered == now

    def _end(self, id: LeaseId, end: LeaseState = LeaseState.ABORTED) -> list[Command]:
        if (lease := self.leases.pop(id, None)) is None:
            return []
        for plane, pages in reversed(lease.pinned().items()):
            self._pins[plane].unpin(pages)
        if lease.state in (LeaseState.COMPUTING, LeaseState.COMPUTED):
            self._shares.give_back(id.sink, id)
        stop = [StopComputing(id)] if lease.state is LeaseState.COMPUTING else []
        lease.enter(end)
        return [*stop, *self._admit(id.sink)]


def _among(ascending: Sequence[int], held: Sequence[int]) -> bool:
    """A growing plane holds one run of pages, so there the two ends decide."""
    deciding = [*ascending[:1], *ascending[-1:]] if isinstance(held, range) else ascending
    return all(index in held for index in deciding)


def _in_turn(leases: Sequence[tuple[LeaseId, _Lease]]) -> list[tuple[LeaseId, _Lease]]:
    """In order of arrival, which the sink has made fair. A lease only lets its tenant's urgent ones by."""
    turns: dict[int, int] = {}
    latest: dict[str, int] = {}
    for arrival, (_, lease) in sorted(enumerate(leases), key=lambda item: item[1][1].priority):
        turns[arrival] = latest[lease.tenant] = max(arrival, latest.get(lease.tenant, 0))
    return [leases[arrival] for arrival in sorted(turns, key=turns.__getitem__)]
