"""The CPU that a streamed token costs in Baton, beside Ray Serve's default streaming path.

Both run in one Ray, with no model: the same answer, reasoning and then a tool call, comes at the same pace in
DeepSeek's real tokens. Baton decodes and parses it; Serve only passes its text on. Counted for Baton are the
real router and a synthetic worker; for Serve, its proxy, an ingress and a generator behind a handle. The
client is not, and checks every answer.
"""

import argparse
import asyncio
import json
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from tokenizers import Tokenizer

from benchmarks.ports import free_port
from benchmarks.samples import CODE, FUNCTION, PROSE, TOKENIZER_FILE, answer
from benchmarks.synthetic import embedded_ray, serve_synthetic
from orchestrator.chat.deepseek.wording import EOS
from orchestrator.config.settings import Config
from workers.checkpoint.tiny_model import write_tiny_model

REASONING, ARGUMENT = PROSE[:200], CODE[:240]
ANSWER = answer(REASONING, ARGUMENT) + EOS
BODY = {
    "model": "m",
    "messages": [{"role": "user", "content": "Write the file."}],
    "tools": [{"type": "function", "function": FUNCTION}],
    "reasoning_effort": "high",
    "stream": True,
}
TIMEOUT_SECONDS = 1800
"""Serve's path falls far behind a thousand streams, and its health checks would then restart it."""
Deltas = list[dict[str, Any]]


class Generator:
    def __init__(self, pieces: list[str], step_seconds: float) -> None:
        self._pieces, self._step_seconds = pieces, step_seconds

    async def __call__(self) -> AsyncIterator[str]:
        for piece in self._pieces:
            await asyncio.sleep(self._step_seconds)
            yield piece


class Ingress:
    def __init__(self, generator: Any) -> None:
        self._generator = generator.options(stream=True)

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import StreamingResponse

        async def events() -> AsyncIterator[str]:
            async for text in self._generator.remote():
                yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n"

        await request.json()
        return StreamingResponse(events(), media_type="text/event-stream")


def is_parsed(deltas: Deltas) -> bool:
    reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas)
    calls = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
    return reasoning == REASONING and json.loads("".join(calls)) == {"body": ARGUMENT}


def is_raw(deltas: Deltas) -> bool:
    return "".join(delta["content"] for delta in deltas) == ANSWER


async def stream(url: str, streams: int, is_right: Callable[[Deltas], bool]) -> int:
    """Returns the most streams that had begun and not ended at one time."""
    begun = ended = most = 0

    async def one(client: aiohttp.ClientSession) -> str:
        nonlocal begun, ended, most
        async with client.post(url, json=BODY, raise_for_status=True) as reply:
            begun += 1
            most = max(most, begun - ended)
            text = await reply.text()
        ended += 1
        return text

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
        for text in await asyncio.gather(*(one(client) for _ in range(streams))):
            events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
            assert is_right([event["choices"][0]["delta"] for event in events]), text[-500:]
    return most


def measure(
    url: str, titles: list[str], counts: list[int], tokens: int, is_right: Callable[[Deltas], bool]
) -> list[tuple[float, str]]:
    """For each count of streams: the CPU microseconds a token of these processes, and the same in words."""
    children = psutil.Process().children(recursive=True)
    processes = [next(p for p in children if title in " ".join(p.cmdline())) for title in titles]
    asyncio.run(stream(url, 4, is_right))
    results = []
    for streams in counts:
        before, began = [sum(process.cpu_times()[:2]) for process in processes], time.monotonic()
        most = asyncio.run(stream(url, streams, is_right))
        costs = [
            (sum(p.cpu_times()[:2]) - t) * 1e6 / (streams * tokens)
            for p, t in zip(processes, before, strict=True)
        ]
        parts = ", ".join(
            f"{name.split(':')[-1]} {cost:.0f}" for name, cost in zip(titles, costs, strict=True)
        )
        words = f"{sum(costs):.0f} µs a token ({parts}); {most} at once, {time.monotonic() - began:.0f} s"
        results.append((sum(costs), words))
    return results


def compare(folder: Path, counts: list[int], step_seconds: float) -> str:
    from ray import serve

    tokenizer = Tokenizer.from_file(TOKENIZER_FILE)
    tokens = tokenizer.encode(ANSWER, add_special_tokens=False).ids
    model = str(write_tiny_model("v4", folder, vocab_size=tokenizer.get_vocab_size()))
    shutil.copy(TOKENIZER_FILE, model)
    config = Config(model=model, served_model_name="m", prefill=0, port=free_port(), max_requests=max(counts))
    proxy_port = free_port()
    serve.start(
        http_options={"host": "127.0.0.1", "port": proxy_port}, logging_config={"log_level": "WARNING"}
    )

    url = serve_synthetic(config, tokens, step_seconds)
    titles = ["baton:router", "baton:decode"]
    ours = measure(f"{url}/v1/chat/completions", titles, counts, len(tokens), is_parsed)
    serve.delete("baton")

    options: dict[str, Any] = {
        "max_ongoing_requests": max(counts),
        "health_check_timeout_s": TIMEOUT_SECONDS,
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
    }
    pieces = [tokenizer.decode([token], skip_special_tokens=False) for token in tokens]
    generator = serve.deployment(Generator, **options).bind(pieces, step_seconds)
    serve.run(serve.deployment(Ingress, **options).bind(generator), name="default")
    titles = ["ray::ProxyActor", "default:Ingress", "default:Generator"]
    theirs = measure(f"http://127.0.0.1:{proxy_port}/", titles, counts, len(tokens), is_raw)
    return "\n".join(
        f"{streams} streams of {len(tokens)} tokens: ratio {a / b:.3f}\n  Baton: {our}\n  Ray Serve: {their}"
        for streams, (a, our), (b, their) in zip(counts, ours, theirs, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[64, 100, 1024])
    parser.add_argument("--step-seconds", type=float, default=0.1)
    arguments = parser.parse_args()
    os.environ["RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S"] = str(TIMEOUT_SECONDS)
    with embedded_ray() as scratch:
        report = compare(scratch / "model", arguments.streams, arguments.step_seconds)
    print(report)  # Last, after all that Ray logs.


if __name__ == "__main__":
    main()
