"""The handoff with one guard or another taken out. Only the proofs use these, to show that they can fail.

Every sink here ignores digests, so that they cannot cover for the guard that is missing.
"""

from collections.abc import Callable
from dataclasses import dataclass

from transfer.pages.pool import PagePool
from transfer.pages.reservations import Committed
from transfer.protocol.handshake import agree
from transfer.protocol.messages import Abort, Confirm, Terms
from transfer.protocol.sink import Deliver, Fence, Release, Sink
from transfer.protocol.source import Seal, Source


@dataclass(frozen=True)
class Machines:
    """What a proof runs. The defaults are the code that serves."""

    source: type[Source] = Source
    sink: type[Sink] = Sink
    pool: type[PagePool] = PagePool
    agree: Callable = agree


class NoDigests(Sink):
    def _intact(self, reservation, offer, contents):
        return True


def agree_to_anything(sink, source):
    return Terms(source.versions.newest, source.incarnation, source.fingerprint_hash)


class IgnoresTerms(Source):
    def _meant_for_me(self, request):
        return True


class KeepsItsName(NoDigests):
    def __init__(self, incarnation, layout):
        super().__init__("D", layout)


class OffersAtOnce(Source):
    def computed(self, id, progress):
        seals = [command for command in super().computed(id, progress) if isinstance(command, Seal)]
        return [sent for seal in seals for offer in seal.offers for sent in self.sealed(id, offer.number, [])]


class NoFence(NoDigests):
    def open(self, terms, reservation, priority=0):
        id, commands = super().open(terms, reservation, priority)
        return id, [command for command in commands if not isinstance(command, Fence)] + self.fenced(id)


class ForgetsIndexK(NoDigests):
    def _wanted(self, reservation):
        return {name: wanted for name, wanted in super()._wanted(reservation).items() if name != "index_k"}


class _OutlivedByReads(NoDigests):
    def read_ended(self, id, number, error=None):
        return super().read_ended(id, number, error) if id in self.pulls else []


class ReadyWithKv(_OutlivedByReads):
    """The suspected bug: the handoff counts as complete while index-K is still in flight."""

    def _complete(self, pull):
        pending = (*pull.unread, *pull.reading, *pull.checking)
        only_index = all(pull.offers[number].plane == "index_k" for number in pending)
        return only_index and not any(pull.unoffered.values())


class DecodesAfterAbort(_OutlivedByReads):
    def receive(self, message):
        if isinstance(message, Abort) and self._active(message.lease):
            return [Deliver(message.lease, Committed(self.pulls.pop(message.lease).reservation, 0))]
        return super().receive(message)


class ConfirmsAnything(Source):
    def _commit(self, commit):
        return [Confirm(commit.lease, 0), *self._end(commit.lease)]


class ReusesLeaseIds(NoDigests):
    def open(self, terms, reservation, priority=0):
        self._serial = max((id.serial for id in self.pulls), default=0)
        return super().open(terms, reservation, priority)

    def digested(self, id, number, contents):
        asked = id in self.pulls and number in self.pulls[id].checking
        return super().digested(id, number, contents) if asked else []


class RevivesLeases(Source):
    def _first_use(self, request):
        return True


class IgnoresGenerations(Source):
    def _unchanged(self, lease, commit):
        return True


class IgnoresPins(PagePool):
    """An engine that reuses pages which a lease has pinned."""

    def pin(self, pages):
        return self.generations(pages)

    def unpin(self, pages):
        pass


class NoQuarantine(_OutlivedByReads):
    def _release_if_quiet(self, id, pull):
        del self.pulls[id]
        return [Release(id, pull.reservation)]


class KeepsPinsAfterCancel(Source):
    def receive(self, message):
        if isinstance(message, Abort) and message.lease in self.leases:
            self.leases[message.lease].offers.clear()
        return super().receive(message)


def without(**parts):
    """The real machines but for `parts`, with digests off."""
    return Machines(**{"sink": NoDigests} | parts)
