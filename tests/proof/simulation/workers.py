"""Simulated workers: the real machines and request lifecycle, with a simulated network and transport."""

import asyncio
from functools import partial

from tests.proof.simulation.engine import Engine
from tests.proof.violation import Invariant, Violation
from transfer import sink, source
from transfer.handshake import Greeting
from transfer.messages import Cause, Open
from transfer.pages import Committed, PrefillJob
from transfer.peer import HandoffFailed
from transfer.room import Room
from transfer.shares import Shares
from workers.lifecycle import Requests

SILENCE = 40.0
"""How long an end of a lease goes without a heartbeat."""


class Worker:
    def __init__(self, cluster, id):
        self.cluster, self.id = cluster, id
        self.loop, self.chance, self.log = cluster.loop, cluster.chance, cluster.log
        self.greeting = Greeting(id, {})
        self.engine = Engine(
            self, cluster.model, self.chance.pick((1, 1.5, 3)), self.chance.pick((5, 16, 16))
        )
        self.peer_share = self.chance.pick((0.5, 1.0))
        self.alive = True
        self.stalled_until = 0.0
        self.peers = {}
        """The other end of each lease."""

    def at(self, when, callback, *arguments):
        """Do something in this process: not if it has died, and not while it is stalled."""
        self.loop.call_at(when, self._do, callback, arguments)

    def soon(self, callback, *arguments):
        self.loop.call_at(self.loop.now + self.chance.delay(), self._do, callback, arguments)

    def die(self):
        self.alive = False

    def _do(self, callback, arguments):
        if self.loop.now < self.stalled_until:
            self.loop.call_at(self.stalled_until, self._do, callback, arguments)
        elif self.alive:
            callback(*arguments)

    def _call(self, method, *arguments):
        if self.log:
            self.log(self.id, method.__name__, *arguments)
        for command in method(*arguments):
            self._run(command)

    def _send(self, message):
        if not self.alive:
            return
        if self.chance.strikes("loss"):
            self.cluster.broken_leases.add(message.lease)
            return
        for _ in range(1 + self.chance.strikes("duplicate")):
            self.loop.call_later(self.chance.delay(), self._arrive, self.peers[message.lease], message)

    def _arrive(self, address, message):
        """At whichever worker has the address by now."""
        peer = self.cluster.workers[address]
        peer._do(peer.receive, (self.address, message))

    def _watch(self, lease):
        if self.chance.strikes("early timer"):
            self.at(self.loop.now + 6 * self.chance.random(), self._time_out, lease)
        self.at(self.loop.now + SILENCE, self._listen, lease)

    def _listen(self, lease):
        """No timer ends a lease whose heartbeats come, so a deadlock stays one."""
        if self.holds(lease):
            peer = self.cluster.workers[self.peers[lease]]
            beats = peer.alive and peer.stalled_until <= self.loop.now and peer.holds(lease)
            if beats and lease not in self.cluster.broken_leases:
                self.at(self.loop.now + SILENCE, self._listen, lease)
            else:
                self._time_out(lease)

    @property
    def address(self):
        return self.id.rstrip("'")


class Prefill(Worker):
    role = "prefill"

    def __init__(self, cluster, id):
        super().__init__(cluster, id)
        self._source = cluster.machines.source(
            self.greeting, self.engine.layout, self.engine.pins, self.peer_share
        )

    def holds(self, lease):
        return lease in self._source.leases

    def receive(self, sender, message):
        self.peers[message.lease] = sender
        self._call(self._source.receive, message)
        if type(message) is Open:
            self._watch(message.lease)

    def _time_out(self, lease):
        self._call(self._source.abort, lease, Cause.LAPSED)

    def _run(self, command):
        kind, lease = type(command), command.lease
        if kind is source.Compute:
            reports = partial(self._call, self._source.computed, lease), partial(self._failed, lease)
            self.engine.prefill(PrefillJob(str(lease), command.prefix, command.priority, *reports))
        elif kind is source.StopComputing:
            self.engine.cancel(str(lease))
        elif kind is source.Seal:
            self.engine.queue(self._seal, command.offers)
        else:
            self._send(command)

    def _failed(self, lease, reason):
        self._call(self._source.abort, lease, Cause.BUSY if reason == "busy" else Cause.FAILED)

    def _seal(self, offers):
        for offer in offers:
            self._call(
                self._source.sealed, offer.lease, offer.number, _digest(self, offer.plane, offer.pages)
            )


class Decode(Worker):
    """Also stands in for `Handoffs`, toward the real `Requests`."""

    role = "decode"

    def __init__(self, cluster, id):
        super().__init__(cluster, id)
        self._sink = cluster.machines.sink(id, self.engine.layout)
        self._room = Room(Shares(self.engine.pins, self.peer_share))
        self._terms, self._results, self._on_settled = {}, {}, {}
        self.requests = Requests(self.engine, self, min_handoff_tokens=1)
        self.engine.emit = self.requests.deliver
        self.sessions = []

    def die(self):
        super().die()
        for session in self.sessions:
            session.break_off()

    def holds(self, lease):
        return lease in self._results

    def receive(self, sender, message):
        self._call(self._sink.receive, message)

    async def pull(self, address, lacking, reserve, priority, origin, holding):
        if address not in self._terms:
            if not (peer := self.cluster.workers[address]).alive:
                raise HandoffFailed(Cause.UNREACHABLE, "connection refused")
            self._terms[address] = self.cluster.machines.agree(sink=self.greeting, source=peer.greeting)
        terms = self._terms[address]
        pages = {plane: len(indexes) for plane, indexes in self.engine.layout.manifest(lacking).items()}
        async with self._room.enter(terms.source, pages, priority, origin.tenant, lacking) as leave:
            try:
                reservation = await reserve()
            except asyncio.CancelledError:
                leave()
                raise
            lease, commands = self._sink.open(terms, reservation, priority)
            result = self._results[lease] = self.loop.create_future()
            self.peers[lease], self._on_settled[lease] = address, leave
            for command in commands:
                self._run(command)
            self._watch(lease)
            try:
                outcome = await asyncio.shield(result)
            except asyncio.CancelledError:
                self._call(self._sink.abort, lease, Cause.CANCELLED)
                if type(result.result()) is Committed:
                    self.engine.release(reservation)
                raise
        if type(outcome) is sink.Fail:
            raise HandoffFailed(outcome.cause, outcome.detail)
        return outcome

    def _time_out(self, lease):
        self._call(self._sink.abort, lease, Cause.SILENT)

    def _run(self, command):
        kind, outcomes = type(command), self.cluster.outcomes
        if kind is sink.Read:
            peer = self.cluster.workers[self.peers[command.offer.lease]]
            owners = self.engine.pins[command.offer.plane].generations(command.pages)
            self.loop.call_later(self.chance.delay(), self._take, peer, command, owners)
        elif kind is sink.Digest:
            self.soon(self._check, command.offer, command.pages)
        elif kind is sink.Fence:
            self.engine.queue(self._call, self._sink.fenced, command.lease)
        elif kind is sink.Deliver:
            outcomes["handoff committed"] += 1
            outcomes["handoff after a prefix hit"] += any(command.committed.reservation.hits.values())
            self._results.pop(command.lease).set_result(command.committed)
            self._on_settled.pop(command.lease)()
        elif kind is sink.Fail:
            outcomes[f"handoff {command.cause}"] += 1
            self._results.pop(command.lease).set_result(command)
            if command.cause in (Cause.MISMATCH, Cause.SILENT):
                self._terms.pop(self.peers[command.lease], None)
        elif kind is sink.Quarantine:
            outcomes["quarantine"] += 1
            self.engine.quarantine(command.reservation)
        elif kind is sink.Release:
            self.engine.release(command.reservation)
            self._on_settled.pop(command.lease)()
        else:
            self._send(command)

    def _take(self, peer, read, owners):
        """A read takes whatever the source's pages hold by now, and hangs while the source is stalled."""
        if self.loop.now < peer.stalled_until:
            self.loop.call_at(peer.stalled_until, self._take, peer, read, owners)
            return
        memory = peer.engine.memory[read.offer.plane]
        values, error = [memory[page] for page in read.offer.pages], None
        if not peer.alive or self.chance.strikes("read error"):
            values, error = values[: len(values) // 2], "the connection broke"
        elif self.chance.strikes("damage"):
            values[-1:] = self.chance.pick(([b"noise"], [], [self.chance.pick(memory)]))
        self.soon(self._land, read, owners, values, error)

    def _land(self, read, owners, values, error):
        offer = read.offer
        if self.engine.pins[offer.plane].generations(read.pages) != owners:
            raise Violation(Invariant.OWNER, f"a read of {offer.lease} lands in {offer.plane} {read.pages}")
        memory = self.engine.memory[offer.plane]
        for page, value in zip(read.pages, values, strict=False):
            memory[page] = value
        self._call(self._sink.read_ended, offer.lease, offer.number, error)

    def _check(self, offer, pages):
        self._call(self._sink.digested, offer.lease, offer.number, _digest(self, offer.plane, pages))


def _digest(worker, plane, pages):
    return [b"|".join(map(worker.engine.memory[plane].__getitem__, pages))]
