"""A real router, decode worker and prefill worker in this process, without Ray."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

import httpx

from orchestrator.api.app import create_app
from orchestrator.config.settings import Config
from orchestrator.routing.dispatcher import Dispatcher
from tests.support.waiting import until
from transfer.rpc.credentials import THIS_PROCESS
from workers.api.client import WorkerClient
from workers.server.worker import start_worker


@asynccontextmanager
async def stack(model, credentials=THIS_PROCESS, **settings):
    """Keywords are config keys. Gives `.http`, `.prefill`, `.decode`, and `.replace(role)`."""
    defaults = {"transport": "grpc", "cache_tokens": 2048, "handoff": "always"}
    config = Config(model=str(model), **defaults | settings)
    async with AsyncExitStack() as started:
        workers = {}

        async def start(role):
            worker = config.worker(role, host="127.0.0.1", threads=1, credentials=credentials)
            workers[role] = await start_worker(worker)
            started.push_async_callback(workers[role].stop)

        async def follow():
            await dispatcher.follow({worker.id: worker.address for worker in workers.values()})

        async def replace(role):
            await start(role)
            await follow()
            return workers[role]

        for role in config.pools:
            await start(role)
        connect = partial(WorkerClient, credentials=credentials)
        dispatcher = Dispatcher(max_requests=16, pools=config.pools, connect=connect)
        started.push_async_callback(dispatcher.close)
        await follow()
        await until(lambda: dispatcher.ready, "the router", 120)
        transport = httpx.ASGITransport(create_app(dispatcher, config.api()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield SimpleNamespace(http=http, replace=replace, **workers)
