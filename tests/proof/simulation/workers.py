"""A simulated worker: a process that can stall or die, around the serving engine and request lifecycle."""

from functools import cached_property

from tests.proof.simulation.ends import SinkEnd, SourceEnd
from tests.proof.simulation.engine import Engine
from transfer.protocol.handshake import Greeting
from workers.server.fetching import Fetcher
from workers.server.lifecycle import RequestHandler


class Worker:
    def __init__(self, cluster, role, id):
        self.cluster, self.role, self.id, self.address = cluster, role, id, id.rstrip("'")
        self.loop, self.chance, self.log = cluster.loop, cluster.chance, cluster.log
        self.greeting = Greeting(id, {})
        self.engine = Engine(
            self, cluster.model, self.chance.pick((1, 1.5, 3)), self.chance.pick((5, 16, 16))
        )
        self.peer_share = self.chance.pick((0.5, 1.0))
        self.alive, self.draining, self.stalled_until = True, False, 0.0
        self.sessions = []
        self.loop.create_task(self.engine.run(lambda outputs: self.requests.deliver(outputs)))

    # Most workers use only some of these.

    @cached_property
    def source(self):
        return SourceEnd(self)

    @cached_property
    def sink(self):
        return SinkEnd(self)

    @cached_property
    def requests(self):
        return RequestHandler(self.engine, self.sink, min_handoff_tokens=1, address=self.address)

    @cached_property
    def fetcher(self):
        return Fetcher(self.engine, self.sink)

    def at(self, when, callback, *arguments):
        self.loop.call_at(when, self.do, callback, arguments)

    def soon(self, callback, *arguments):
        self.loop.call_at(self.loop.now + self.chance.delay(), self.do, callback, arguments)

    def do(self, callback, arguments):
        """Do something in this process: not if it has died, and not while it is stalled."""
        if self.loop.now < self.stalled_until:
            self.loop.call_at(self.stalled_until, self.do, callback, arguments)
        elif self.alive:
            callback(*arguments)

    def die(self):
        self.alive = False
        for session in self.sessions:
            session.break_off()
