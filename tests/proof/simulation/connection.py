"""What stands between the real router and a simulated worker, in place of `workers.api.client`."""

import asyncio

from tests.proof.simulation.engine import MAX_LENGTH
from transfer.pages.pool import PageCounts
from workers.api.client import WorkerUnreachable
from workers.api.status import WorkerStatus


class Client:
    def __init__(self, cluster, address):
        self._cluster, self._address = cluster, address
        self._worker = cluster.workers[address]

    async def status(self, metrics=False):
        worker = self._cluster.workers[self._address]
        if worker.stalled_until > worker.loop.now:
            await asyncio.sleep(worker.stalled_until - worker.loop.now)
        if not worker.alive:
            raise WorkerUnreachable("connection refused")
        return WorkerStatus(worker.id, worker.role, 0, "", MAX_LENGTH, 0, 0, _NO_PAGES, True, worker.draining)

    def session(self, on_outputs, on_end):
        return Session(self._worker, on_outputs, on_end)

    async def close(self):
        pass


_NO_PAGES = PageCounts()


class Session:
    """A stream: it keeps order each way, and what is on its way when it breaks is lost."""

    def __init__(self, worker, on_outputs, on_end):
        self._worker, self._loop, self._chance = worker, worker.loop, worker.chance
        self._on_outputs, self._on_end = on_outputs, on_end
        self._open = True
        self._last_order = self._last_output = 0.0
        worker.sessions.append(self)
        if not worker.alive:
            self.break_off()

    def start(self, request, sources):
        self._worker.cluster.outcomes["resumed in mid-answer"] += bool(request.generated)
        if self._worker.log:
            self._worker.log(
                "router starts", request.id.split(".")[0], request.generated, "on", self._worker.id
            )
        self._order(self._start, request, sources)
        if self._chance.strikes("broken session"):
            self._loop.call_later(12 * self._chance.random(), self.break_off)

    def cancel(self, id):
        self._order(self._worker.requests.cancel, id)

    def move(self, id):
        self._order(self._worker.requests.move, id)

    def close(self):
        self._on_end = None
        self._shut()

    def break_off(self):
        if self._open:
            self._shut()
            self._loop.call_later(self._chance.delay(), lambda: self._on_end and self._on_end("broken"))

    def _shut(self):
        if self._open:
            self._open = False
            self._order(self._worker.requests.cancel_all, self._reply)

    def _start(self, request, sources):
        if self._open:
            self._worker.requests.start(request, sources, self._reply)

    def _order(self, callback, *arguments):
        self._last_order = max(self._last_order, self._loop.now + self._chance.delay())
        self._worker.at(self._last_order, callback, *arguments)

    def _reply(self, output):
        self._last_output = max(self._last_output, self._loop.now + self._chance.delay())
        self._loop.call_at(self._last_output, self._hear, output)

    def _hear(self, output):
        if self._open:
            self._on_outputs([output])
            # Only now has the worker a sequence to move.
            if not (output.finish or self._worker.draining) and self._chance.strikes("drain"):
                self._worker.cluster.drain(self._worker)
