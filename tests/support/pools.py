"""Real workers and the real dispatcher on one event loop, with no Ray and no HTTP."""

import asyncio
from contextlib import asynccontextmanager, closing

from orchestrator.operations.samples import Samples
from orchestrator.routing.dispatcher import Dispatcher
from orchestrator.routing.timeouts import Timeouts
from tests.support.engines import Answer
from tests.support.waiting import until
from transfer.protocol.settings import HandoffSettings
from transfer.tiers.settings import TierSettings
from workers.api.config import EngineConfig, WorkerConfig
from workers.server.worker import start_worker

TIMEOUTS = Timeouts(poll_period=0.05, poll_timeout=30)


def metric(worker, name, **labels):
    return Samples(worker.status(metrics=True).metrics).total(name, **labels)


async def read(stream):
    with closing(stream):
        async with asyncio.timeout(120):
            return Answer([output async for output in stream])


class Pools:
    def __init__(self, model, min_handoff_tokens, probe_seconds, settings):
        self._probe_seconds = probe_seconds
        self.tiers = settings.pop("tiers", TierSettings())
        settings = {"dtype": "float32", "device": "cpu", "cache_tokens": 4096} | settings
        self._config = (
            EngineConfig(str(model), **settings),
            HandoffSettings(transport="grpc"),
            min_handoff_tokens,
        )
        self.workers, self.routers = [], []
        self.router = self.new_router()

    def new_router(self):
        self.routers.append(Dispatcher(max_requests=256, pools={}, timeouts=TIMEOUTS))
        return self.routers[-1]

    async def start_worker(self, role):
        config = WorkerConfig(role, *self._config, probe_seconds=self._probe_seconds, tiers=self.tiers)
        return await start_worker(config)

    async def add(self, role):
        self.workers.append(worker := await self.start_worker(role))
        await self.announce()
        return worker

    async def announce(self):
        """Returns once every router has heard from every worker."""
        for router in self.routers:
            await router.follow(
                {worker.id: worker.address for worker in self.workers}, [""] * len(self.routers)
            )
            await until(lambda: all(router._workers[worker.id].status for worker in self.workers))  # noqa: B023

    async def remove(self, *workers):
        """As Serve does it: leave the directory and drain."""
        self.workers = [worker for worker in self.workers if worker not in workers]
        async with asyncio.timeout(120):
            await asyncio.gather(self.announce(), *(worker.stop(600) for worker in workers))

    def start(self, request):
        return self.router.generate([request])[0]

    async def generate(self, request):
        return await read(self.start(request))

    async def wait_idle(self):
        def busy(status):
            pages = status.pages
            return status.running + status.waiting + pages.live + pages.pinned + pages.quarantined

        await until(lambda: not any(busy(worker.status()) for worker in self.workers))


@asynccontextmanager
async def pools(model, *, prefill=0, decode=0, min_handoff_tokens=1, probe_seconds=0, **settings):
    """`settings` are `tiers` and `EngineConfig`'s; by default float32 on the CPU."""
    started = Pools(model, min_handoff_tokens, probe_seconds, settings)
    try:
        for role in ["prefill"] * prefill + ["decode"] * decode:
            await started.add(role)
        yield started
    finally:
        for router in started.routers:
            await router.close()
        await asyncio.gather(*(worker.stop() for worker in started.workers))
