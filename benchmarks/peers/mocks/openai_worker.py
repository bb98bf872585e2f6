"""A worker that speaks OpenAI's chat API, as vllm-router needs. Asked directly, it is the baseline."""

import asyncio
import json
import sys
import time
from pathlib import Path
from typing import Any

from aiohttp import web


def event(text: str, finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": finish}
    chunk = {"id": f"chatcmpl-{0:024}", "object": "chat.completion.chunk", "created": 0, "model": "model"}
    return b"data: %b\n\n" % json.dumps(chunk | {"choices": [choice]}).encode()


def main(script: dict[str, Any], port: int) -> None:
    step, pieces = script["step_seconds"], script["pieces"]
    events = [event(piece) for piece in pieces]

    async def chat(request: web.Request) -> web.StreamResponse:
        last = (await request.json())["max_tokens"] - 1
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        for data in events[:last]:
            await reply.write(data)
            await asyncio.sleep(step - time.monotonic() % step)
        await reply.write_eof(event(pieces[last], "length") + b"data: [DONE]\n\n")
        return reply

    async def health(request: web.Request) -> web.Response:
        return web.json_response({})

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/health", health)])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, shutdown_timeout=0)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()), int(sys.argv[2]))
