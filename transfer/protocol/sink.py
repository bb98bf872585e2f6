"""The sink's side of the handoff, as a state machine: events in, commands out; no I/O and no clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from transfer.pages.layout import Layout
from transfer.pages.reservations import Committed, Reservation
from transfer.protocol.binding import Contents, bind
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
class _Handoff:
    reservation: Reservation
    unoffered: dict[str, set[int]]
    fenced: bool = False
    offers: dict[int, Offer] = field(default_factory=dict)
    # An offer's number passes through these three, and is verified once it has left the last.
    unread: list[int] = field(default_factory=list)
    reading: set[int] = field(default_factory=set)
    checking: set[int] = field(default_factory=set)
    committing: bool = False
    failed: bool = False

    def pages(self, offer: Offer) -> list[int]:
        """Where an offer belongs, by the page table that attention will use."""
        return list(map(self.reservation.empty[offer.plane].__getitem__, offer.indexes))


class Sink:
    """All of a worker's incoming handoffs. Messages may be lost, repeated or late."""

    def __init__(self, incarnation: str, layout: Layout) -> None:
        self._incarnation = incarnation
        self._layout = layout
        self._serial = 0
        self.handoffs: dict[LeaseId, _Handoff] = {}

    def open(
        self, terms: Terms, reservation: Reservation, priority: int = 0
    ) -> tuple[LeaseId, list[Command]]:
        """Take over a reservation. It comes back in exactly one `Deliver` or `Release`."""
        wanted = self._wanted(reservation)
        self._serial += 1
        id = LeaseId(self._incarnation, self._serial)
        self.handoffs[id] = _Handoff(reservation, {name: set(indexes) for name, indexes in wanted.items()})
        oldest_open = next(other.serial for other, handoff in self.handoffs.items() if not handoff.failed)
        prefix = reservation.prefix
        tokens = prefix.tokens[: reservation.length]
        return id, [Open(id, terms, oldest_open, tokens, prefix.salt, wanted, priority), Fence(id)]

    def receive(self, message: ToSink) -> list[Command]:
        if (handoff := self._active(message.lease)) is None:
            return []
        match message:
            case Offer():
                return self._offered(handoff, message)
            case Confirm():
                return self._confirmed(handoff, message)
            case Abort():
                return self._fail(message.lease, handoff, message.cause, message.detail)

    def fenced(self, id: LeaseId) -> list[Command]:
        if (handoff := self._active(id)) is None:
            return []
        handoff.fenced = True
        return self._advance(id, handoff)

    def read_ended(self, id: LeaseId, number: int, error: str | None = None) -> list[Command]:
        handoff = self.handoffs[id]
        handoff.reading.remove(number)
        if handoff.failed:
            return self._release_if_quiet(id, handoff)
        if error is not None:
            return self.abort(id, Cause.READ_FAILED, error)
        handoff.checking.add(number)
        offer = handoff.offers[number]
        return [*self._advance(id, handoff), Digest(offer, handoff.pages(offer))]

    def digested(self, id: LeaseId, number: int, contents: Contents) -> list[Command]:
        if (handoff := self._active(id)) is None:
            return []
        offer = handoff.offers[number]
        if not self._intact(handoff.reservation, offer, contents):
            where = f"pages {offer.indexes[0]} to {offer.indexes[-1]} of plane {offer.plane}"
            return self.abort(id, Cause.DAMAGED, f"{where} do not match their digest")
        handoff.checking.remove(number)
        return self._advance(id, handoff)

    def abort(self, id: LeaseId, cause: Cause, detail: str = "") -> list[Command]:
        """End a handoff from this side. Safe at any time."""
        if (handoff := self._active(id)) is None:
            return []
        return [Abort(id, cause, detail), *self._fail(id, handoff, cause, detail)]

    def _active(self, id: LeaseId) -> _Handoff | None:
        handoff = self.handoffs.get(id)
        return None if handoff is None or handoff.failed else handoff

    def _wanted(self, reservation: Reservation) -> dict[str, list[int]]:
        """What the sink must hold, in every plane, follows from its own layout (guard 4)."""
        wanted = {}
        for name, indexes in self._layout.manifest(reservation.length).items():
            hits = reservation.hits[name]
            wanted[name] = [index for index in indexes if index not in hits]
            if reservation.empty[name].keys() != set(wanted[name]):
                raise ValueError(f"the reservation's pages in plane {name} are not those of the manifest")
        return wanted

    def _offered(self, handoff: _Handoff, offer: Offer) -> list[Command]:
        if offer.number in handoff.offers:
            return []
        unoffered, indexes = handoff.unoffered.get(offer.plane, set()), set(offer.indexes)
        if not (0 < len(indexes) == len(offer.indexes) == len(offer.pages) and indexes <= unoffered):
            return self.abort(offer.lease, Cause.FAILED, "the source offered pages that were not wanted")
        unoffered -= indexes
        handoff.offers[offer.number] = offer
        handoff.unread.append(offer.number)
        return self._advance(offer.lease, handoff)

    def _advance(self, id: LeaseId, handoff: _Handoff) -> list[Command]:
        """Read only after the fence on the pages' last user (guard 3); commit after reading (guard 5)."""
        if not handoff.fenced:
            return []
        commands: list[Command] = []
        while handoff.unread and len(handoff.reading) < READ_WINDOW:
            offer = handoff.offers[handoff.unread.pop(0)]
            handoff.reading.add(offer.number)
            commands.append(Read(offer, handoff.pages(offer)))
        if not handoff.committing and self._complete(handoff):
            handoff.committing = True
            commands.append(
                Commit(id, [handoff.offers[number].generations for number in sorted(handoff.offers)])
            )
        return commands

    def _complete(self, handoff: _Handoff) -> bool:
        return not (handoff.unread or handoff.reading or handoff.checking or any(handoff.unoffered.values()))

    def _intact(self, reservation: Reservation, offer: Offer, contents: Contents) -> bool:
        plane = self._layout[offer.plane]
        return bind(reservation.prefix, reservation.length, plane, offer.indexes, contents) == list(
            offer.digests
        )

    def _confirmed(self, handoff: _Handoff, confirm: Confirm) -> list[Command]:
        if not handoff.committing:
            return self.abort(confirm.lease, Cause.FAILED, "the source confirmed before the commit")
        del self.handoffs[confirm.lease]
        return [Deliver(confirm.lease, Committed(handoff.reservation, confirm.cached_tokens))]

    def _fail(self, id: LeaseId, handoff: _Handoff, cause: Cause, detail: str) -> list[Command]:
        handoff.failed = True
        pages = self._release_if_quiet(id, handoff) or [Quarantine(id, handoff.reservation)]
        return [*pages, Fail(id, cause, detail)]

    def _release_if_quiet(self, id: LeaseId, handoff: _Handoff) -> list[Command]:
        """A read cannot be cancelled, so its pages get no new owner until it has ended (guard 6)."""
        if handoff.reading:
            return []
        del self.handoffs[id]
        return [Release(id, handoff.reservation)]
