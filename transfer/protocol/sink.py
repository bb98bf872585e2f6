"""The sink's side of the handoff, as a state machine: events in, commands out; no I/O and no clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from transfer.pages.layout import Layout
from transfer.pages.reservations import Committed, Reservation
from transfer.protocol.messages import (
    Abort,
    Cause,
    Commit,
    Confirm,
    LeaseId,
    Offer,
    Open,
    Terms,
    ToSink,
    ToSource,
)
from transfer.protocol.offer_digests import Contents, offer_digests
from transfer.protocol.states import PULL, PullState

READ_WINDOW = 4
"""The most reads in flight for one handoff: enough to keep a link busy, and all that an abort waits for."""


@dataclass(frozen=True, slots=True)
class Fence:
    """Wait for the work that the device has queued so far; report with `fenced`."""

    lease: LeaseId


@dataclass(frozen=True, slots=True)
class Read:
    """Copy an offer into `pages`. Report with `read_ended`, and only when no more bytes can land."""

    offer: Offer
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class Digest:
    """Digest `pages` of the offer's plane; report with `digested`."""

    offer: Offer
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class Deliver:
    lease: LeaseId
    committed: Committed


@dataclass(frozen=True, slots=True)
class Fail:
    """The handoff is over. Its pages come back with `Release`, now or after a `Quarantine`."""

    lease: LeaseId
    cause: Cause
    detail: str


@dataclass(frozen=True, slots=True)
class Quarantine:
    lease: LeaseId
    reservation: Reservation


@dataclass(frozen=True, slots=True)
class Release:
    lease: LeaseId
    reservation: Reservation


Command = Fence | Read | Digest | Deliver | Fail | Quarantine | Release | ToSource
"""A message is a command to send it."""


@dataclass
class _Pull:
    reservation: Reservation
    unoffered: dict[str, set[int]]
    state: PullState = PULL.first
    offers: dict[int, Offer] = field(default_factory=dict)
    # The work in hand. An offer's number passes through these three, and is then verified.
    unread: list[int] = field(default_factory=list)
    reading: set[int] = field(default_factory=set)
    checking: set[int] = field(default_factory=set)

    def enter(self, state: PullState) -> None:
        self.state = PULL.take(self.state, state)

    def pages(self, offer: Offer) -> list[int]:
        """Where an offer belongs, by the page table that attention will use."""
        return list(map(self.reservation.empty[offer.plane].__getitem__, offer.indexes))


class Sink:
    """All of a worker's incoming handoffs. Messages may be lost, repeated or late."""

    def __init__(self, incarnation: str, layout: Layout) -> None:
        self._incarnation = incarnation
        self._layout = layout
        self._serial = 0
        self.pulls: dict[LeaseId, _Pull] = {}

    def open(
        self, terms: Terms, reservation: Reservation, priority: int = 0
    ) -> tuple[LeaseId, list[Command]]:
        """Take over a reservation. It comes back in exactly one `Deliver` or `Release`."""
        wanted = self._wanted(reservation)
        self._serial += 1
        id = LeaseId(self._incarnation, self._serial)
        self.pulls[id] = _Pull(reservation, {name: set(indexes) for name, indexes in wanted.items()})
        oldest_open = next(other.serial for other in self.pulls if self._active(other))
        prefix = reservation.prefix
        tokens = prefix.tokens[: reservation.length]
        next_token = prefix.tokens[reservation.length] if self._layout.lookahead else None
        request = Open(
            id,
            terms,
            oldest_open,
            tokens,
            prefix.salt,
            wanted,
            priority,
            next_token=next_token,
            sampling=reservation.sampling,
        )
        return id, [request, Fence(id)]

    def receive(self, message: ToSink) -> list[Command]:
        if (pull := self._active(message.lease)) is None:
            return []
        match message:
            case Offer():
                return self._offered(pull, message)
            case Confirm():
                return self._confirmed(pull, message)
            case Abort():
                return self._fail(message.lease, pull, message.cause, message.detail)

    def fenced(self, id: LeaseId) -> list[Command]:
        if (pull := self._active(id)) is None or pull.state is not PullState.FENCING:
            return []
        pull.enter(PullState.READING)
        return self._advance(id, pull)

    def read_ended(self, id: LeaseId, number: int, error: str | None = None) -> list[Command]:
        pull = self.pulls[id]
        pull.reading.remove(number)
        if pull.state is PullState.QUARANTINED:
            return self._release_if_quiet(id, pull)
        if error is not None:
            return self.abort(id, Cause.READ_FAILED, error)
        pull.checking.add(number)
        offer = pull.offers[number]
        return [*self._advance(id, pull), Digest(offer, pull.pages(offer))]

    def digested(self, id: LeaseId, number: int, contents: Contents) -> list[Command]:
        if (pull := self._active(id)) is None:
            return []
        offer = pull.offers[number]
        if not self._intact(pull.reservation, offer, contents):
            where = f"pages {offer.indexes[0]} to {offer.indexes[-1]} of plane {offer.plane}"
            return self.abort(id, Cause.DAMAGED, f"{where} do not match their digest")
        pull.checking.remove(number)
        return self._advance(id, pull)

    def abort(self, id: LeaseId, cause: Cause, detail: str = "") -> list[Command]:
        """End a handoff from this side. Safe at any time."""
        if (pull := self._active(id)) is None:
            return []
        return [Abort(id, cause, detail), *self._fail(id, pull, cause, detail)]

    def _active(self, id: LeaseId) -> _Pull | None:
        pull = self.pulls.get(id)
        return None if pull is None or pull.state is PullState.QUARANTINED else pull

    def _wanted(self, reservation: Reservation) -> dict[str, list[int]]:
        """What the sink must hold, in every plane, follows from its own layout (guard 4)."""
        wanted = {}
        for name, indexes in self._layout.manifest(reservation.length).items():
            empty, live = reservation.empty[name], self._layout[name].span(reservation.length)
            lacking = set(indexes).difference(reservation.hits[name])
            left_out = lacking.difference(empty)
            if len(lacking) != len(empty) + len(left_out) or any(index in live for index in left_out):
                raise ValueError(f"the reservation's pages in plane {name} are not those of the manifest")
            wanted[name] = sorted(empty)
        return wanted

    def _offered(self, pull: _Pull, offer: Offer) -> list[Command]:
        if offer.number in pull.offers:
            return []
        unoffered, indexes = pull.unoffered.get(offer.plane, set()), set(offer.indexes)
        if not (0 < len(indexes) == len(offer.indexes) == len(offer.pages) and indexes <= unoffered):
            return self.abort(offer.lease, Cause.FAILED, "the source offered pages that were not wanted")
        if sorted(offer.indexes) != list(offer.indexes):
            return self.abort(offer.lease, Cause.FAILED, "the source offered pages out of order")
        unoffered -= indexes
        pull.offers[offer.number] = offer
        pull.unread.append(offer.number)
        return self._advance(offer.lease, pull)

    def _advance(self, id: LeaseId, pull: _Pull) -> list[Command]:
        """Read only after the fence on the pages' last user (guard 3); commit after reading (guard 5)."""
        if pull.state is PullState.FENCING:
            return []
        commands: list[Command] = []
        while pull.unread and len(pull.reading) < READ_WINDOW:
            offer = pull.offers[pull.unread.pop(0)]
            pull.reading.add(offer.number)
            commands.append(Read(offer, pull.pages(offer)))
        if pull.state is PullState.READING and self._complete(pull):
            pull.enter(PullState.COMMITTING)
            commands.append(Commit(id, [pull.offers[number].generations for number in sorted(pull.offers)]))
        return commands

    def _complete(self, pull: _Pull) -> bool:
        return not (pull.unread or pull.reading or pull.checking or any(pull.unoffered.values()))

    def _intact(self, reservation: Reservation, offer: Offer, contents: Contents) -> bool:
        plane = self._layout[offer.plane]
        found = offer_digests(reservation.prefix, reservation.length, plane, offer.indexes, contents)
        # The source's other copies were not read, and may have been rounded differently.
        return found[:: plane.aliases] == list(offer.digests[:: plane.aliases])

    def _confirmed(self, pull: _Pull, confirm: Confirm) -> list[Command]:
        if pull.state is not PullState.COMMITTING:
            return self.abort(confirm.lease, Cause.FAILED, "the source confirmed before the commit")
        self.pulls.pop(confirm.lease).enter(PullState.DELIVERED)
        return [Deliver(confirm.lease, Committed(pull.reservation, confirm.cached_tokens))]

    def _fail(self, id: LeaseId, pull: _Pull, cause: Cause, detail: str) -> list[Command]:
        if released := self._release_if_quiet(id, pull):
            return [*released, Fail(id, cause, detail)]
        pull.enter(PullState.QUARANTINED)
        return [Quarantine(id, pull.reservation), Fail(id, cause, detail)]

    def _release_if_quiet(self, id: LeaseId, pull: _Pull) -> list[Command]:
        """A read cannot be cancelled, so its pages get no new owner until it has ended (guard 6)."""
        if pull.reading:
            return []
        self.pulls.pop(id).enter(PullState.RELEASED)
        return [Release(id, pull.reservation)]
