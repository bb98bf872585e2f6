"""What it costs to check prefix hits: `hit` times one long hit, and `agents` serves with and without."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Literal
from unittest.mock import patch

import torch
import typer
import uvloop

from benchmarks import sessions
from orchestrator.config.settings import Config
from orchestrator.routing.dispatcher import Dispatcher
from orchestrator.routing.policy import RoutingPolicy
from transfer.pages.digester import LocalDigester
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.pool import PagePool
from transfer.pages.seals import Seals
from transfer.pages.store import PageStore

app = typer.Typer(help=__doc__)

Planes = Mapping[Plane, list[int]]
"""Each plane, with its page's bytes in each layer."""


def planes(*rows: tuple[Role, int, int | None, list[int]]) -> Planes:
    return {
        Plane(f"{role}{number}", role, tokens, sum(layers), "", lookback=lookback): layers
        for number, (role, tokens, lookback, layers) in enumerate(rows)
    }


FLASH = planes(
    (Role.KV, 256, None, [64 * 584] * 21 + [2 * 584] * 20),
    (Role.INDEX_K, 256, None, [64 * 132] * 21),
    (Role.WINDOW, 64, 127, [64 * 584] * 43),
    (Role.COMPRESSOR, 4, 7, [4 * 2048 * 4, 4 * 512 * 4] * 21),
    (Role.COMPRESSOR, 8, 127, [8 * 1024 * 4] * 20),
)
MODELS = {
    "V4-Flash, fp8, as vLLM lays it out": FLASH,
    "SmolLM2-135M, float32, torch engine": planes((Role.KV, 16, None, [16 * 30 * 2 * 3 * 64 * 4])),
}


async def time_hit(name: str, model: Planes, tokens: int, rounds: int, device: str) -> None:
    layout = Layout(tuple(model))
    counts = {plane.name: len(plane.span(layout.resume_point(tokens))) for plane in model}
    segments = {
        plane.name: [torch.ones(counts[plane.name], n, dtype=torch.uint8, device=device) for n in layers]
        for plane, layers in model.items()
    }
    pools = {name: PagePool(count) for name, count in counts.items()}
    pages = {
        name: random.Random(0).sample(pool.allocate(pool.size), pool.size) for name, pool in pools.items()
    }
    seals = Seals(pools, [LocalDigester(PageStore(layout, segments))])
    for plane, some in pages.items():
        seals.add(plane, some)
    await seals.damaged(pages)
    seconds = []
    for number in range(rounds):
        # A flipped bit in each round shows that the check has read the pages.
        segments[layout.planes[0].name][-1][0, number] ^= 1
        if device != "cpu":
            torch.cuda.synchronize()
        began = time.perf_counter()
        damaged = await seals.damaged(pages)
        seconds.append(time.perf_counter() - began)
        if damaged != {layout.planes[0].name: [0]}:
            raise RuntimeError(f"the check found {damaged}")
    size, median = sum(p.page_bytes * counts[p.name] for p in model), statistics.median(seconds)
    print(f"{name}: {size / 1e6:,.0f} MB in {median * 1e3:.1f} ms, {size / median / 1e9:.1f} GB/s")


@app.command()
def hit(tokens: int = 100_000, rounds: int = 5, device: str = "cpu") -> None:
    """The check alone. A worker runs it beside a step."""
    for name, model in MODELS.items():
        uvloop.run(time_hit(name, model, tokens, rounds, device))


def run_worker(config: Config, role: Literal["prefill", "decode"], pipe: Connection, checks: Any) -> None:
    """While `checks` is off, the engine seals and checks nothing. Handoffs keep their digests."""
    from workers.engines.torch.integrity import Integrity

    def switched(method: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: method(*arguments) if checks.value else None

    with patch.multiple(Integrity, taken=switched(Integrity.taken), published=switched(Integrity.published)):
        sessions.run_worker(config, role, pipe, sessions.CONTEXT.Value("d"))


async def serve(router: Dispatcher, salt: str, length: int, turns: int, clients: int) -> tuple[float, float]:
    """Tokens a second, and the median time to first token of the turns after the first."""
    waits = []

    async def client(pick: random.Random) -> None:
        prompt = sessions.text(length, pick)
        for number in range(turns):
            turn = await sessions.ask(router, prompt, salt)
            if number:
                waits.append(turn.first_token_seconds)
            prompt = [*prompt, *turn.answer, *sessions.text(sessions.MORE_TOKENS, pick)]

    began = time.perf_counter()
    await asyncio.gather(*(client(random.Random(number)) for number in range(clients)))
    return clients * turns * sessions.ANSWER_TOKENS / (time.perf_counter() - began), statistics.median(waits)


@app.command()
def agents(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: int = 1200,
    turns: int = 6,
    clients: int = 1,
    rounds: int = 6,
    always: bool = False,
) -> None:
    """The sessions of `benchmarks.sessions` without pauses. The same workers take turns with and without."""
    config = Config(model=model, dtype="float32", cache_tokens=16384, handoff="always" if always else "auto")
    checks = sessions.CONTEXT.Value("b", True)

    async def measure(workers: Mapping[str, str]) -> None:
        ratios: list[list[float]] = []
        async with sessions.routing(workers, RoutingPolicy()) as router:
            await serve(router, "warm-up", prompt, 2, clients)
            for number in range(rounds):
                results = {}
                for on in (True, False) if number % 2 else (False, True):
                    checks.value = on
                    rate, wait = results[on] = await serve(router, f"{number} {on}", prompt, turns, clients)
                    print(f"checks {'on' if on else 'off'}: {rate:.2f} tokens/s, cached turn {wait:.4f} s")
                ratios.append([ours / bare for ours, bare in zip(results[True], results[False], strict=True)])
        for name, column in zip(
            ("throughput", "cached turn's first token"), zip(*ratios, strict=True), strict=True
        ):
            middle, low, high = statistics.median(column), min(column), max(column)
            print(f"{name}, with checks to without: median {middle:.3f}, from {low:.3f} to {high:.3f}")

    with sessions.started(run_worker, config, checks) as workers:
        uvloop.run(measure(workers))


if __name__ == "__main__":
    app()
