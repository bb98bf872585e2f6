"""A worker with all that goes on around its bookkeeping: memory, a device's queue, reads and digests.

A side is immutable, and its methods list the moves that it can make next.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from tests.proof.exhaustive.frozen import Freezer, Frozen
from tests.proof.exhaustive.hosts import Kernel
from tests.proof.violation import Invariant
from transfer.protocol.messages import Cause, Open
from transfer.protocol.sink import Digest, Fence, Read
from transfer.protocol.source import Seal


class Fault(StrEnum):
    LOSS = "a message is lost"
    DUPLICATE = "a message arrives twice"
    CANCEL = "a client cancels"
    ABORT = "the source's engine fails a job"
    EXPIRY = "a timer fires early, at either end"
    READ_ERROR = "a read fails, with any part of its bytes landed"
    RESTART = "either end restarts"
    NEW_WEIGHTS = "the source restarts with other weights"
    DAMAGE = "a read flips bytes, takes the wrong page, or reports bytes that it has dropped"
    EARLY_END = "a read is reported as ended, and goes on writing"


LANDED = "landed"


class Copy(NamedTuple):
    """A read in flight. For each page, `carried` has "" at first, then the bytes taken, then LANDED."""

    read: Frozen
    owners: tuple
    carried: tuple
    reported: bool = False


class Move(NamedTuple):
    label: str
    side: "Side"
    sent: frozenset = frozenset()


def describe(offer):
    return f"{offer.lease} {offer.plane}" + (f"+{offer.indexes[0]}" if offer.indexes[0] else "")


@dataclass(frozen=True, slots=True)
class Side:
    freezer: Freezer
    host: Frozen
    memory: tuple
    queue: tuple = ()
    """Kernels and fences, which the device runs in order."""
    digests: frozenset = frozenset()
    """Offers whose pages are to be digested, in any order."""
    copies: frozenset = frozenset()

    def call(self, label, method, *arguments):
        """The move of calling the host, in a list that is empty if the host cannot do it now."""
        if (result := self.freezer.call(self.host, method, *arguments)) is None:
            return []
        host, effects = result
        queue, digests, copies, sent = self.queue, self.digests, self.copies, set()
        for effect in effects:
            match effect.value:
                case Kernel() | Fence() | Seal():
                    queue += (effect,)
                case Digest():
                    digests |= {effect}
                case Read(offer, pages):
                    owners = tuple(host.value.owners[offer.plane, page] for page in pages)
                    copies |= {Copy(effect, owners, ("",) * len(pages))}
                case _:
                    sent.add((isinstance(self, SourceSide), effect))
        side = type(self)(self.freezer, host, self.memory, queue, digests, copies)
        return [Move(label, side, frozenset(sent))]

    def swept(self):
        """Without the fences and digests of leases that have ended here."""
        held = self.host.value.leases
        queue = tuple(
            work for work in self.queue if isinstance(work.value, Kernel) or work.value.lease in held
        )
        digests = (each for each in self.digests if getattr(each.value, "offer", each.value).lease in held)
        return replace(self, queue=queue, digests=frozenset(digests))

    def _written(self, writes):
        return tuple((dict(self.memory) | dict(writes)).items())

    def _contents(self, plane, pages):
        """A perfect digest: the bytes themselves."""
        memory = dict(self.memory)
        return ("".join(memory[plane, page] for page in pages).encode(),)

    def _device(self):
        if not self.queue:
            return []
        work, rest = self.queue[0].value, replace(self, queue=self.queue[1:])
        if not isinstance(work, Kernel):
            return rest._fenced(f"{self.role} fence passes for {work.lease}", work)
        wrote = ", ".join(f"{value} to page {page}" for (_, page), value in work.writes)
        return [Move(f"{self.role} kernel writes {wrote}", replace(rest, memory=self._written(work.writes)))]


class SourceSide(Side):
    __slots__ = ()
    role = "source"

    def moves(self):
        yield from self._device()
        for lease in self.host.value.jobs:
            yield from self.call(f"source queues a kernel for {lease}", "compute", lease)
        for pending in self.digests:
            offer, rest = pending.value, replace(self, digests=self.digests - {pending})
            arguments = offer.lease, offer.number, self._contents(offer.plane, offer.pages)
            yield from rest.call(f"source seals {describe(offer)}", "call", "sealed", *arguments)

    def faults(self, kinds):
        for lease in self.host.value.leases if Fault.EXPIRY in kinds else ():
            yield from self.time_out(lease)
        for lease in self.host.value.jobs if Fault.ABORT in kinds else ():
            yield from self.call(f"source fails the job of {lease}", "call", "abort", lease, Cause.FAILED)

    def time_out(self, lease):
        return self.call(f"source lets {lease} lapse", "call", "abort", lease, Cause.LAPSED)

    def _fenced(self, label, seal):
        return [Move(label, replace(self, digests=self.digests.union(map(self.freezer.freeze, seal.offers))))]


class SinkSide(Side):
    __slots__ = ()
    role = "sink"

    def moves(self):
        yield from self._device()
        for request in self.host.value.live:
            yield from self.call(f"sink finishes {request}, whose last kernel is queued", "finish", request)
        for pending in self.digests:
            offer, rest = pending.value.offer, replace(self, digests=self.digests - {pending})
            arguments = offer.lease, offer.number, self._contents(offer.plane, pending.value.pages)
            yield from rest.call(f"sink checks {describe(offer)}", "call", "digested", *arguments)
        for copy in self.copies:
            yield from self._land(copy)
            if set(copy.carried) == {LANDED}:
                yield from self._end(copy, "ends")

    def moves_toward(self, name, weights, memory):
        """The moves that depend on the source. A read reaches whichever source is there, lease or none."""
        for request in self.host.value.waiting:
            for move in self.call("", "start", request, name, weights):
                opened = [message.value.lease for _, message in move.sent if isinstance(message.value, Open)]
                label = f"sink computes {request} itself" if move.side.queue != self.queue else ""
                label = f"sink opens {opened[0]} for {request}" if opened else label
                yield move._replace(label=label or f"sink refuses {name} as the source for {request}")
        for copy in self.copies:
            offer = copy.read.value.offer
            for slot, page in enumerate(offer.pages):
                if not copy.carried[slot]:
                    value = dict(memory)[offer.plane, page]
                    yield self._carry(copy, slot, value, f"takes {value} from source page {page}")

    def faults(self, kinds):
        for lease, request in self.host.value.leases.items():
            if Fault.CANCEL in kinds:
                yield from self.call(f"client cancels {request}", "cancel", lease)
            if Fault.EXPIRY in kinds:
                yield from self.time_out(lease)
        for copy in self.copies:
            if Fault.READ_ERROR in kinds:
                yield from self._end(copy, "fails", error="broken")
            if Fault.DAMAGE in kinds:
                yield from self._end(copy, "is reported done, and drops the rest")
                for slot, value in enumerate(copy.carried):
                    if value not in ("", LANDED):
                        yield self._carry(copy, slot, "noise", f"flips bits of {value}")
            if Fault.EARLY_END in kinds and not copy.reported:
                for move in self._end(copy, "is reported done too early"):
                    copies = move.side.copies | {copy._replace(reported=True)}
                    yield move._replace(side=replace(move.side, copies=copies))

    def misreads(self, memory):
        for copy in self.copies:
            offer = copy.read.value.offer
            for slot, right in enumerate(offer.pages):
                for (plane, page), value in memory:
                    if not copy.carried[slot] and plane == offer.plane and page != right:
                        yield self._carry(copy, slot, value, f"strays to source page {page}, takes {value}")

    def time_out(self, lease):
        return self.call(f"sink gives up on {lease}", "call", "abort", lease, Cause.SILENT)

    def broken(self):
        """The safety invariants that do not hold here, each with what is wrong."""
        memory, view = dict(self.memory), self.host.value
        for request, pages in view.live.items():
            for (plane, page), right in pages:
                if (found := memory[plane, page]) != right:
                    yield Invariant.BYTES, f"{request} has {found} in {plane} page {page}, not {right}"
        for copy in self.copies:
            read = copy.read.value
            for page, owner in zip(read.pages, copy.owners, strict=True):
                if view.owners.get((read.offer.plane, page), owner) != owner:
                    yield Invariant.OWNER, f"read {describe(read.offer)} may still write to page {page}"

    def _fenced(self, label, fence):
        return self.call(label, "call", "fenced", fence.lease)

    def _carry(self, copy, slot, value, label, **changes):
        moved = copy._replace(carried=(*copy.carried[:slot], value, *copy.carried[slot + 1 :]))
        side = replace(self, copies=self.copies - {copy} | {moved}, **changes)
        return Move(f"read {describe(copy.read.value.offer)} {label}", side)

    def _land(self, copy):
        read = copy.read.value
        for slot, (page, value) in enumerate(zip(read.pages, copy.carried, strict=True)):
            if value not in ("", LANDED):
                memory = self._written([((read.offer.plane, page), value)])
                yield self._carry(copy, slot, LANDED, f"lands {value} in sink page {page}", memory=memory)

    def _end(self, copy, verb, error=None):
        offer, rest = copy.read.value.offer, replace(self, copies=self.copies - {copy})
        label = f"read {describe(offer)} {verb}"
        if copy.reported:
            return [Move(label, rest)]
        return rest.call(label, "call", "read_ended", offer.lease, offer.number, error)
