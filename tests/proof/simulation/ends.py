"""A simulated worker's two ends of handoffs: the real machines, with a simulated network and transport."""

import asyncio
from functools import partial

from tests.proof.violation import Invariant, Violation
from transfer.handoff.peer import HandoffFailed
from transfer.handoff.share_queue import ShareQueue
from transfer.pages.reservations import Busy, Committed, PrefillJob
from transfer.protocol import sink, source
from transfer.protocol.messages import Cause, Open
from transfer.protocol.shares import Shares

SILENCE = 40.0
"""How long an end of a lease goes without a heartbeat."""
_KINDS = {("prefill", "decode"): "handoff", ("decode", "prefill"): "fetch", ("decode", "decode"): "move"}


class End:
    def __init__(self, worker):
        self.worker, self.cluster, self.engine = worker, worker.cluster, worker.engine
        self.loop, self.chance = worker.loop, worker.chance
        self.peers = {}
        """The address of the other end of each lease."""

    def _call(self, method, *arguments):
        if self.cluster.log:
            self.cluster.log(self.worker.id, method.__name__, *arguments)
        for command in method(*arguments):
            self._run(command)

    def _send(self, message):
        if not self.worker.alive:
            return
        if self.chance.strikes("loss"):
            self.cluster.broken_leases.add(message.lease)
            return
        for _ in range(1 + self.chance.strikes("duplicate")):
            self.loop.call_later(self.chance.delay(), self._arrive, self.peers[message.lease], message)

    def _arrive(self, address, message):
        """At whichever worker has the address by now."""
        peer = self.cluster.workers[address]
        peer.do(self._other_end(peer).receive, (self.worker.address, message))

    def _watch(self, lease):
        if self.chance.strikes("early timer"):
            self.worker.at(self.loop.now + 6 * self.chance.random(), self._time_out, lease)
        self.worker.at(self.loop.now + SILENCE, self._listen, lease)

    def _listen(self, lease):
        """No timer ends a lease whose heartbeats come, so a deadlock stays one."""
        if self.holds(lease):
            peer = self.cluster.workers[self.peers[lease]]
            beats = peer.alive and peer.stalled_until <= self.loop.now and self._other_end(peer).holds(lease)
            if beats and lease not in self.cluster.broken_leases:
                self.worker.at(self.loop.now + SILENCE, self._listen, lease)
            else:
                self._time_out(lease)


class SourceEnd(End):
    def __init__(self, worker):
        super().__init__(worker)
        self._source = self.cluster.machines.source(
            worker.greeting, self.engine.layout, self.engine.pins, worker.peer_share
        )

    @property
    def leases(self):
        return self._source.leases

    def _other_end(self, peer):
        return peer.sink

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
            reports = partial(self._computed, lease), partial(self._failed, lease)
            self.engine.prefill(PrefillJob(str(lease), command.prefix, command.priority, *reports))
        elif kind is source.StopComputing:
            self.engine.cancel(str(lease))
        elif kind is source.Seal:
            self.engine.queue(self._seal, command.offers)
        else:
            self._send(command)

    def _computed(self, lease, progress):
        if self.chance.strikes("job error"):
            self._failed(lease, "the step failed")
        else:
            self._call(self._source.computed, lease, progress)

    def _failed(self, lease, reason):
        self._call(self._source.abort, lease, Cause.BUSY if isinstance(reason, Busy) else Cause.FAILED)

    def _seal(self, offers):
        for offer in offers:
            self._call(
                self._source.sealed, offer.lease, offer.number, _digest(self, offer.plane, offer.pages)
            )


class SinkEnd(End):
    """Also stands in for `Handoffs`, toward the real `Requests` and `Fetcher`."""

    def __init__(self, worker):
        super().__init__(worker)
        self._sink = self.cluster.machines.sink(worker.id, self.engine.layout)
        self._share_queue = ShareQueue(Shares(self.engine.pins, worker.peer_share))
        self._terms, self._results, self._on_settled = {}, {}, {}

    def _other_end(self, peer):
        return peer.source

    def holds(self, lease):
        return lease in self._results

    def receive(self, sender, message):
        self._call(self._sink.receive, message)

    async def pull(self, address, lacking, reserve, priority, origin, holding=None):
        if address not in self._terms:
            if not (peer := self.cluster.workers[address]).alive:
                raise HandoffFailed(Cause.UNREACHABLE, "connection refused")
            self._terms[address] = self.cluster.machines.agree(
                sink=self.worker.greeting, source=peer.greeting
            )
        terms = self._terms[address]
        if holding:
            await self._invite(self.cluster.workers[address], holding, priority, origin)
        pages = {plane: len(indexes) for plane, indexes in self.engine.layout.manifest(lacking).items()}
        async with self._share_queue.enter(terms.source, pages, priority, origin.tenant, lacking) as leave:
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

    async def _invite(self, peer, *arguments):
        """The peer fetches from this worker, and may give that up at any point."""
        answered = self.loop.create_future()

        def begin():
            task = self.loop.create_task(peer.fetcher.fetch(*arguments))
            task.add_done_callback(answered.set_result)
            early = self.chance.strikes("early timer")
            peer.at(self.loop.now + (6 * self.chance.random() if early else SILENCE / 2), task.cancel)

        peer.soon(begin)
        await asyncio.wait([answered], timeout=SILENCE)
        if not answered.done():
            raise HandoffFailed(Cause.SILENT, "no answer from the source")

    def _time_out(self, lease):
        self._call(self._sink.abort, lease, Cause.SILENT)

    def _run(self, command):
        kind, outcomes = type(command), self.cluster.outcomes
        if kind is sink.Read:
            peer = self.cluster.workers[self.peers[command.offer.lease]]
            owners = self.engine.pins[command.offer.plane].generations(command.pages)
            self.loop.call_later(self.chance.delay(), self._take, peer, command, owners)
        elif kind is sink.Digest:
            self.worker.soon(self._check, command.offer, command.pages)
        elif kind is sink.Fence:
            self.engine.queue(self._call, self._sink.fenced, command.lease)
        elif kind is sink.Deliver:
            peer = self.cluster.workers[self.peers[command.lease]]
            outcomes[f"{_KINDS[peer.role, self.worker.role]} committed"] += 1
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
        # A source that has restarted since its offer may have a smaller pool.
        values, error = [memory[page] for page in read.offer.pages if page < len(memory)], None
        if not peer.alive or len(values) < len(read.pages) or self.chance.strikes("read error"):
            values, error = values[: len(values) // 2], "the connection broke"
        elif self.chance.strikes("damage"):
            values[-1:] = self.chance.pick(([b"noise"], [], [self.chance.pick(memory)]))
        self.worker.soon(self._land, read, owners, values, error)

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


def _digest(end, plane, pages):
    return [b"|".join(map(end.engine.memory[plane].__getitem__, pages))]
