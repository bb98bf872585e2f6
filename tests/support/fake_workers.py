"""The real dispatcher before workers that a test steps by hand."""

import asyncio
from dataclasses import replace

from orchestrator.routing.dispatcher import Dispatcher
from orchestrator.routing.timeouts import Timeouts
from transfer.pages.pool import PageCounts
from workers.api.client import WorkerUnreachable
from workers.api.request import Finish, Output, Request
from workers.api.status import WorkerStatus

QUICK = Timeouts(poll_period=0.005, poll_timeout=0.02, replacement=30, warm_up=30)


class FakeWorker:
    """A client and its session in one. The token at each position of an answer is that position."""

    def __init__(self, name):
        role = {"p": "prefill", "d": "decode"}[name[0]]
        self.state = WorkerStatus(
            name, role, 1, "f", 9999, 0, 0, PageCounts(free=4), True, False, f"up_{name} 1\n"
        )
        self.running, self.started, self.moves = {}, [], []
        self.dead = self.hung = self.closed = False
        self.polls = 0

    async def status(self, metrics=False):
        self.polls += 1
        if self.dead:
            raise WorkerUnreachable("refused")
        if self.hung:
            await asyncio.Event().wait()
        return self.state if metrics else replace(self.state, metrics="")

    def introduce(self, introduction):
        pass

    def session(self, on_outputs, on_end):
        self.emit, self.end = on_outputs, on_end
        return FakeSession(self)

    async def close(self):
        self.closed = True

    def step(self, times=1):
        for _ in range(times):
            for request in list(self.running.values()):
                token = len(request.generated)
                self.running[request.id] = replace(request, generated=(*request.generated, token))
                finish = Finish.LENGTH if token + 1 == request.max_tokens else None
                if finish:
                    del self.running[request.id]
                self.emit([Output(request.id, token, finish, cached_tokens=7)])

    def fail(self):
        self.emit([Output(self.running.popitem()[0], None, Finish.ERROR, error="out of order")])

    def die(self):
        self.dead = True
        self.end("connection reset")


class FakeSession:
    def __init__(self, worker):
        self.worker = worker

    def start(self, request, sources):
        self.worker.running[request.id] = request
        self.worker.started.append((request, sources))

    def cancel(self, request_id):
        self.worker.running.pop(request_id, None)

    def move(self, request_id):
        self.worker.moves.append(request_id)

    def close(self):
        self.worker.running.clear()


class World(dict):
    def __init__(self, pools=None, endpoint="", max_requests=4, **timeouts):
        self.router = Dispatcher(
            max_requests=max_requests,
            pools=pools or {"decode": 1},
            endpoint=endpoint,
            timeouts=replace(QUICK, **timeouts),
            connect=lambda address: self.setdefault(address, FakeWorker(address)),
        )

    def add(self, name, **status):
        self[name] = FakeWorker(name)
        self[name].state = replace(self[name].state, **status)

    async def list(self, *names, endpoints=()):
        await self.router.follow({name: name for name in names}, endpoints)
        await asyncio.sleep(0)

    def ask(self, max_tokens=5, prompt=(1, 2, 3), id="r", **fields):
        return self.router.generate([Request(id, prompt, max_tokens, **fields)])[0]
