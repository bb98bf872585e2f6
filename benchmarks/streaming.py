"""The CPU that a streamed token costs in Baton, beside Ray Serve's default streaming path.

Both run in one Ray, with no model: tokens come at the same fixed pace. Counted for Baton are the real router
and a synthetic worker; for Serve, its proxy, an ingress and a generator behind a handle. The client is not.
"""

import argparse
import asyncio
import json
import os
import shutil
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import psutil

from benchmarks.ports import free_port
from orchestrator.cluster.environment import embedded_environment
from orchestrator.cluster.supervisor import make_scratch
from orchestrator.config import Config
from protos import worker_pb2 as pb
from protos.worker_pb2_grpc import add_WorkerServicer_to_server
from transfer.credentials import Credentials
from transfer.pool import PageCounts
from transfer.rpc import open_server
from workers import wire
from workers.request import Finish, Output
from workers.status import WorkerStatus

TARGET = 0.1
WORD = 260
"""The token " the", for SmolLM2."""


class SyntheticWorker:
    """Speaks a decode worker's wire, and gives every sequence one token a step."""

    async def __init__(self, model: str, step_seconds: float) -> None:  # type: ignore[misc]
        from orchestrator.cluster.directory import Directory
        from orchestrator.cluster.token import shared_token

        self._step_seconds = step_seconds
        self._server, address = open_server("127.0.0.1", Credentials(shared_token()))
        add_WorkerServicer_to_server(self, self._server)
        await self._server.start()
        Directory(model).join("decode", "synthetic", address)

    async def Status(self, request: Any, context: Any) -> pb.StatusReply:
        return wire.encode_status(
            WorkerStatus("synthetic", "decode", 0, "", 8192, 0, 0, PageCounts(), True, False)
        )

    async def Session(self, orders: AsyncIterator[pb.Orders], context: Any) -> None:
        left: dict[str, int] = {}

        async def listen() -> None:
            async for order in orders:
                left.update({start.id: start.max_tokens for start in order.starts})

        listener = asyncio.create_task(listen())
        while not listener.done():
            await asyncio.sleep(self._step_seconds)
            outputs = [
                Output(name, WORD, Finish.LENGTH if count == 1 else None) for name, count in left.items()
            ]
            left = {name: count - 1 for name, count in left.items() if count > 1}
            if outputs:
                await context.write(wire.encode_step(outputs))


class Generator:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds

    async def __call__(self, count: int) -> AsyncIterator[str]:
        for _ in range(count):
            await asyncio.sleep(self._step_seconds)
            yield " the"


class Ingress:
    def __init__(self, generator: Any) -> None:
        self._generator = generator.options(stream=True)

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import StreamingResponse

        async def events(count: int) -> AsyncIterator[str]:
            async for text in self._generator.remote(count):
                yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n"

        return StreamingResponse(events((await request.json())["max_tokens"]), media_type="text/event-stream")


async def stream(url: str, streams: int, tokens: int) -> int:
    """Returns how many events had text."""
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "max_tokens": tokens,
    }

    async def one(client: aiohttp.ClientSession) -> int:
        async with client.post(url, json=body, raise_for_status=True) as reply:
            text = await reply.text()
        assert text.count(" the") == tokens, text[-500:]
        return sum(" the" in event for event in text.split("\n\n"))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        return sum(await asyncio.gather(*(one(client) for _ in range(streams))))


def measure(url: str, titles: list[str], streams: int, tokens: int) -> tuple[float, str]:
    """The CPU microseconds a token of the processes with these titles, and the same in words."""
    children = psutil.Process().children(recursive=True)
    processes = [next(p for p in children if title in " ".join(p.cmdline())) for title in titles]
    asyncio.run(stream(url, streams, 3))
    before = [sum(process.cpu_times()[:2]) for process in processes]
    events = asyncio.run(stream(url, streams, tokens))
    costs = [
        (sum(p.cpu_times()[:2]) - t) * 1e6 / (streams * tokens)
        for p, t in zip(processes, before, strict=True)
    ]
    parts = ", ".join(f"{title.split(':')[-1]} {cost:.0f}" for title, cost in zip(titles, costs, strict=True))
    total = sum(costs)
    return total, f"{total:.0f} µs a token ({parts}); {streams * tokens / events:.2f} tokens an event"


def compare(streams: int, tokens: int, step_seconds: float) -> str:
    from ray import serve

    from orchestrator.cluster.application import deployment
    from orchestrator.cluster.replicas import RouterReplica

    config, proxy_port = Config(served_model_name="m", prefill=0, port=free_port()), free_port()
    serve.start(
        http_options={"host": "127.0.0.1", "port": proxy_port}, logging_config={"log_level": "WARNING"}
    )

    worker = deployment(SyntheticWorker, "decode", 1, config, 0).bind(config.model, step_seconds)
    router = serve.run(
        deployment(RouterReplica, "router", 1, config, 0).bind(config, worker),
        name="baton",
        route_prefix=None,
    )
    while not (url := router.url_if_ready.remote().result()):
        pass
    ours, our_line = measure(f"{url}/v1/chat/completions", ["baton:router", "baton:decode"], streams, tokens)
    serve.delete("baton")

    options: dict[str, Any] = {
        "max_ongoing_requests": streams,
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
    }
    generator = serve.deployment(Generator, **options).bind(step_seconds)
    serve.run(serve.deployment(Ingress, **options).bind(generator), name="default")
    titles = ["ray::ProxyActor", "default:Ingress", "default:Generator"]
    theirs, their_line = measure(f"http://127.0.0.1:{proxy_port}/", titles, streams, tokens)
    return (
        f"Baton: {our_line}\nRay Serve: {their_line}\nRatio: {ours / theirs:.3f} (target: at most {TARGET})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--step-seconds", type=float, default=0.1)
    arguments = parser.parse_args()
    os.environ.update(embedded_environment(os.environ))  # Before Ray is imported.
    import ray

    from orchestrator.cluster.connect import start_ray

    scratch = make_scratch()
    try:
        start_ray(scratch)
        report = compare(arguments.streams, arguments.tokens, arguments.step_seconds)
    finally:
        ray.shutdown()
        shutil.rmtree(scratch, ignore_errors=True)
    print(report)  # Last, after all that Ray logs.


if __name__ == "__main__":
    main()
