"""How long one key's requests take, alone and while a key at its limit retries without a pause."""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from benchmarks.servers import servers
from orchestrator.config.settings import Config

KEYS = [{"name": "other", "key": "other"}, {"name": "limited", "key": "limited", "tokens_per_minute": 1}]
BODY = {"prompt": "A relay race is", "max_tokens": 32, "temperature": 0, "ignore_eos": True}


async def ask(http: aiohttp.ClientSession, key: str) -> int:
    async with http.post("/v1/completions", json=BODY, headers={"x-api-key": key}) as reply:
        await reply.read()
        return reply.status


async def timed(
    http: aiohttp.ClientSession, requests: int, retrying: int, refusals: Counter[int]
) -> list[float]:
    async def retry() -> None:
        while True:
            refusals[await ask(http, "limited")] += 1

    flood, seconds = [asyncio.create_task(retry()) for _ in range(retrying)], []
    for _ in range(requests):
        began = time.monotonic()
        if (status := await ask(http, "other")) != 200:
            raise RuntimeError(f"the other key got {status}")
        seconds.append(time.monotonic() - began)
    for task in flood:
        task.cancel()
    await asyncio.gather(*flood, return_exceptions=True)
    return seconds


async def measure(url: str, rounds: int, requests: int, clients: int) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        for key in ("other", "limited"):  # The second overdraws its tokens for half an hour.
            await ask(http, key)
        alone, beside, refusals = list[float](), list[float](), Counter[int]()
        for _ in range(rounds):
            alone += await timed(http, requests, 0, refusals)
            beside += await timed(http, requests, clients, refusals)
    if refusals.keys() != {429}:
        raise RuntimeError(f"the limited key got {dict(refusals)}")
    quiet, loaded = statistics.median(alone), statistics.median(beside)
    print(f"Median of {len(alone)} requests: {quiet:.3f} s alone, {loaded:.3f} s beside {clients} clients")
    print(f"Ratio {loaded / quiet:.2f}, with {refusals[429] / sum(beside):.0f} refusals a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys.yaml")).write_text(json.dumps({"keys": KEYS}))
        command = ["baton", "serve", arguments.model, "--keys-file", str(keys), "--no-dashboard"]
        with servers([(command, {})]) as (url,):
            asyncio.run(measure(url, arguments.rounds, arguments.requests, arguments.clients))


if __name__ == "__main__":
    main()
