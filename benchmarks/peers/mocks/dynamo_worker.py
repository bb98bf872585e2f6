"""A worker for Dynamo's front end. It runs in the peers' environment, so it imports nothing of Baton."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvloop
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model  # type: ignore[import-not-found]
from dynamo.runtime import DistributedRuntime  # type: ignore[import-not-found]


async def main(script: dict[str, Any]) -> None:
    step = script["step_seconds"]

    async def generate(request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        *tokens, last = script["tokens"][: request["stop_conditions"]["max_tokens"]]
        for token in tokens:
            yield {"token_ids": [token]}
            await asyncio.sleep(step - time.monotonic() % step + 0.001)  # uvloop may wake a little early.
        yield {"token_ids": [last], "finish_reason": "length"}

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat,
        endpoint,
        script["model"],
        "model",
        worker_type=WorkerType.Aggregated,
        ignore_weights=True,
    )
    await endpoint.serve_endpoint(generate, graceful_shutdown=False)


if __name__ == "__main__":
    uvloop.run(main(json.loads(Path(sys.argv[1]).read_bytes())))
