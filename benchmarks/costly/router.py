"""A router's HTTP side with DeepSeek V4's real tokenizer, in a process of its own, with no workers."""

import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.samples import TOKENIZER_FILE
from orchestrator.api.app import create_app
from orchestrator.cluster.http import HttpServer, collect_less_often
from orchestrator.config.api import ApiSettings
from orchestrator.routing.backend import Load, OutputStream, Overloaded
from orchestrator.routing.timeline import Timeline
from workers.api.request import Finish, Output, Request

_MAX_REQUESTS = 16
_CONTEXT = 1 << 20
_TOKEN = 260


class _Stream:
    def __init__(self, backend: "_Backend", request: Request) -> None:
        self._backend, self._request = backend, request
        self.backlog = 0
        self.timeline = Timeline()

    async def __aiter__(self) -> AsyncIterator[Output]:
        """With logprobs it runs as fast as it is read, to fill a socket's buffers soon."""
        request, logprobs = self._request, self._request.sampling.logprobs
        for count in range(1, request.max_tokens + 1):
            await asyncio.sleep(0 if logprobs else 0.01)
            output = Output(request.id, _TOKEN, Finish.LENGTH if count == request.max_tokens else None)
            if logprobs:
                output.logprob, output.top_logprobs = -1.0, [(_TOKEN + n, -1.0) for n in range(logprobs)]
                self._backend.fast_tokens += 1
            yield output

    def close(self) -> None:
        self._backend.streams.discard(self)


class _Backend:
    ready = True
    load = Load()
    max_length = _CONTEXT

    def __init__(self) -> None:
        self.streams: set[_Stream] = set()
        self.fast_tokens = 0

    def generate(self, requests: Sequence[Request]) -> list[OutputStream]:
        if len(self.streams) + len(requests) > _MAX_REQUESTS:
            raise Overloaded
        streams = [_Stream(self, request) for request in requests]
        self.streams.update(streams)
        return list(streams)

    async def status(self) -> dict[str, Any]:
        return {"fast_tokens": self.fast_tokens}

    async def metrics(self) -> bytes:
        return b""


async def _serve(port: int, folder: Path) -> None:
    """Until its standard input is closed."""
    (folder / "tokenizer.json").symlink_to(TOKENIZER_FILE)
    config = {"eos_token_id": 1, "vocab_size": 129280, "max_position_embeddings": _CONTEXT}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "deepseek_v4"}))
    settings = ApiSettings(str(folder), profile="v4", api_keys=("costly", "other"), admin_key="admin")
    collect_less_often()
    server = HttpServer(create_app(_Backend(), settings), "127.0.0.1", port, 0)
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(_serve(int(sys.argv[1]), Path(temporary)))
