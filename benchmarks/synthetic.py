"""The real router, in an embedded Ray, before a worker with no model that gives all the same answer."""

import asyncio
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.cluster.environment import embedded_environment
from orchestrator.cluster.folders import make_scratch
from orchestrator.config.settings import Config
from protos import worker_pb2 as pb
from protos.worker_pb2_grpc import add_WorkerServicer_to_server
from transfer.pages.pool import PageCounts
from transfer.rpc.channels import open_server
from transfer.rpc.credentials import Credentials
from workers.api import wire
from workers.api.request import Finish, Output
from workers.api.status import WorkerStatus


class SyntheticWorker:
    """Speaks a decode worker's wire, and gives a sequence its first token at once, then one a step."""

    async def __init__(self, model: str, tokens: list[int], step_seconds: float) -> None:  # type: ignore[misc]
        from orchestrator.cluster.credentials import shared_token
        from orchestrator.cluster.directory import Directory
        from orchestrator.cluster.ray_internals import keep_replica_on_loopback

        keep_replica_on_loopback()
        self._tokens, self._step_seconds = tokens, step_seconds
        self._server, address = open_server("127.0.0.1", Credentials(shared_token("baton")))
        add_WorkerServicer_to_server(self, self._server)
        await self._server.start()
        Directory("baton", model).join("decode", "synthetic", address)

    async def Status(self, request: Any, context: Any) -> pb.StatusReply:
        return wire.encode_status(
            WorkerStatus("synthetic", "decode", 0, "", 8192, 0, 0, PageCounts(), True, False)
        )

    async def Introduce(self, request: Any, context: Any) -> pb.Introduced:
        return pb.Introduced()

    async def Session(self, orders: AsyncIterator[pb.Orders], context: Any) -> None:
        answers: dict[str, Iterator[Output]] = {}
        writing = asyncio.Lock()

        async def step(ids: list[str]) -> None:
            outputs = [next(answers[id]) for id in ids]
            for output in outputs:
                if output.finish:
                    del answers[output.request_id]
            if outputs:
                async with writing:
                    await context.write(wire.encode_step(outputs))

        async def listen() -> None:
            async for order in orders:
                answers.update({start.id: self._answer(start) for start in order.starts})
                await step([start.id for start in order.starts])

        listener = asyncio.create_task(listen())
        while not listener.done():
            await asyncio.sleep(self._step_seconds - time.monotonic() % self._step_seconds)
            await step(list(answers))

    def _answer(self, start: pb.Start) -> Iterator[Output]:
        *tokens, last = self._tokens[: start.max_tokens]
        id, finish = start.id, Finish.STOP if start.max_tokens >= len(self._tokens) else Finish.LENGTH
        for token in tokens:
            yield Output(id, token)
        yield Output(id, last, finish)


@contextmanager
def embedded_ray() -> Iterator[Path]:
    """Gives a scratch folder. Enter it before Ray is imported."""
    os.environ.update(embedded_environment(os.environ))
    import ray

    from orchestrator.cluster.connect import start_ray

    scratch = make_scratch()
    try:
        start_ray(scratch)
        yield Path(scratch)
    finally:
        ray.shutdown()
        shutil.rmtree(scratch, ignore_errors=True)


def serve_synthetic(config: Config, tokens: list[int], step_seconds: float) -> str:
    """Returns the router's URL, once it is ready."""
    from ray import cloudpickle, serve

    from orchestrator.cluster.application import deployment
    from orchestrator.cluster.replicas import RouterReplica

    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # A replica cannot import benchmarks.
    worker = deployment(SyntheticWorker, "decode", 1, config, 0).bind(config.model, tokens, step_seconds)
    application = deployment(RouterReplica, "router", 1, config, 0).bind(config, {}, worker)
    router = serve.run(application, name="baton", route_prefix=None)
    while not (url := router.url_if_ready.remote().result()):
        pass
    return str(url)
