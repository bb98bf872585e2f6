"""What the cache tiers give and cost. Each command measures both sides of a ratio in one run."""

import asyncio
import os
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import numpy as np
import torch
import typer
import uvloop

from benchmarks import sessions
from benchmarks.page_checks import MODELS, Planes
from orchestrator.config.settings import Config
from orchestrator.routing.dispatcher import Dispatcher
from transfer.pages.layout import Layout
from transfer.pages.pool import PagePool
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import CachedSequence, Reservation
from transfer.pages.seals import Seals
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.tiers.blocks import Blocks
from transfer.tiers.loader import Loader
from transfer.tiers.opening import open_stores
from transfer.tiers.saver import Saver
from transfer.tiers.settings import TierSettings
from transfer.transports.shard import LocalShard
from workers.api.client import WorkerClient
from workers.api.request import Finish, Output, Request, Sampling
from workers.checkpoint.tiny_model import write_tiny_model
from workers.permissions import exposure
from workers.server.worker import Worker, start_worker

app = typer.Typer(help=__doc__)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 4.0


@contextmanager
def folder() -> Iterator[Path]:
    """`TMPDIR` chooses the disk."""
    with tempfile.TemporaryDirectory(prefix="baton-tiers-") as name:
        yield Path(name)


def on_disk(path: Path) -> dict[str, Any]:
    return {"disk_cache_dir": str(path), "disk_cache_gib": GIB}


@asynccontextmanager
async def serving(model: str, threads: int = 1, **settings: Any) -> AsyncIterator[tuple[Dispatcher, Worker]]:
    """One decode worker in this process, behind the serving dispatcher."""
    config = Config(model=model, dtype="float32", prefill=0, transport="grpc", probe_seconds=0, **settings)
    worker = await start_worker(
        config.worker("decode", host="127.0.0.1", threads=threads, credentials=sessions.CREDENTIALS)
    )
    connect = partial(WorkerClient, credentials=sessions.CREDENTIALS)
    router = Dispatcher(max_requests=256, pools={"decode": 1}, connect=connect)
    try:
        await router.follow({worker.id: worker.address})
        while not router.ready:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        yield router, worker
    finally:
        await router.close()
        await worker.stop(config.drain_seconds)


def spread(ratios: Sequence[float]) -> str:
    return f"median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"


async def turn(router: Dispatcher, prompt: list[int], tokens: int) -> tuple[float, list[Output]]:
    """The time to the first token, and all outputs."""
    began, request = time.perf_counter(), Request("turn", prompt, tokens, Sampling(seed=1, logprobs=3))
    (stream,) = router.generate([request])
    with closing(stream):
        heard = [(time.perf_counter() - began, output) async for output in stream]
    wait, outputs = heard[0][0], [output for _, output in heard]
    if outputs[-1].finish is not Finish.LENGTH:
        raise RuntimeError(f"a request failed: {outputs[-1].error}")
    return wait, outputs


@app.command()
def agents(
    model: str = MODEL, count: int = 8, prompt: int = 800, turns: int = 4, answer: int = 8, threads: int = 2
) -> None:
    """Agents take turns on a worker whose pool holds a quarter of them. Their first turns count too.

    Then a new worker and a new router on the same folder get one more turn. `--model v4` is the tiny V4.
    """
    longest = prompt + (turns + 1) * (answer + sessions.MORE_TOKENS)
    pool = {"cache_tokens": max(count // 4, 1) * (longest + 256), "max_length": longest}

    async def run(name: str, contexts: list[list[int]], turns: int, **tiers: Any) -> tuple[float, list[Any]]:
        waits, shares, bits = [], [], []
        async with serving(model, threads, deterministic=True, **pool, **tiers) as (router, _):
            for context in contexts * turns:
                wait, outputs = await turn(router, list(context), answer)
                waits.append(wait)
                shares.append(outputs[0].cached_tokens / len(context))
                bits += [(each.token, each.logprob, list(each.top_logprobs)) for each in outputs]
                context += [each.token for each in outputs if each.token is not None]
                context += sessions.text(sessions.MORE_TOKENS, random.Random(len(waits)))
        wait, share = statistics.median(waits), statistics.median(shares)
        print(f"{name}: medians of {wait:.3f} s to the first token, and {share:.1%} of the prompt cached")
        return wait, bits

    def prompts() -> list[list[int]]:
        return [sessions.text(prompt, random.Random(-number)) for number in range(count)]

    with folder() as path:
        if model == "v4":
            model = str(write_tiny_model("v4", path / "model"))
        bare, answers = uvloop.run(run("no tiers", prompts(), turns))
        for name, tiers in (("host", {"host_cache_gib": GIB}), ("disk", on_disk(path))):
            wait, theirs = uvloop.run(run(name, contexts := prompts(), turns, **tiers))
            if theirs != answers:
                raise RuntimeError(f"the answers differ with the {name} tier")
            print(
                f"{name}: {wait / bare:.3f} of the time without tiers; the same tokens and log-probabilities"
            )
        uvloop.run(run("after a restart", contexts, 1, **on_disk(path)))


@app.command()
def overhead(
    model: str = MODEL,
    clients: int = 8,
    prompt: int = 128,
    answer: int = 48,
    rounds: int = 15,
    threads: int = 2,
) -> None:
    """Throughput with both tiers on and no hits. A round lasts until its last page is written."""

    async def seconds(router: Dispatcher, worker: Worker, salt: str) -> float:
        prompts = [sessions.text(prompt, random.Random(number)) for number in range(clients)]
        began = time.perf_counter()
        await asyncio.gather(*(sessions.ask(router, each, salt, answer) for each in prompts))
        if worker._tiering:
            await worker._tiering.flush()
        return time.perf_counter() - began

    async def measure(path: Path) -> None:
        pool = {"cache_tokens": 2 * clients * (prompt + answer), "max_length": prompt + answer + 1}
        ratios = []
        async with (
            serving(model, threads, **pool) as bare,
            serving(model, threads, **pool, host_cache_gib=GIB, **on_disk(path)) as tiered,
        ):
            for number in range(rounds + 1):
                order = (bare, tiered) if number % 2 else (tiered, bare)
                taken = {side: await seconds(*side, str(number)) for side in order}
                ratios.append(taken[bare] / taken[tiered])
            tiers = tiered[1].status().tiers
        stored = ", ".join(f"{tier.used_bytes / 2**20:.0f} MiB in {tier.name}" for tier in tiers)
        print(f"throughput with tiers, to that without: {spread(ratios[1:])}; {stored}")

    with folder() as path:
        uvloop.run(measure(path))


async def time_loads(name: str, model: Planes, megabytes: int, rounds: int, path: Path) -> None:
    layout = Layout(tuple(model))
    blocks = Blocks(layout, 1, name)
    length = max(1, (megabytes << 20) // blocks.shape.nbytes) * blocks.tokens
    tokens, spans = [0] * (length + 1), {plane.name: plane.span(length) for plane in model}
    sizes = {plane: len(span) for plane, span in spans.items()}
    store = PageStore.allocate(layout, sizes, torch.device("cpu"))
    memory = [segments[0].numpy().reshape(-1) for segments in store.segments.values()]
    for array in memory:
        array[::512] = np.random.default_rng(0).integers(256, size=len(array[::512]), dtype=np.uint8)
    shard = LocalShard(store, HandoffSettings(transport="grpc"))
    pools = {plane: PagePool(size) for plane, size in sizes.items()}
    tables = {
        plane: dict(
            zip(spans[plane], random.Random(0).sample(pool.allocate(pool.size), pool.size), strict=True)
        )
        for plane, pool in pools.items()
    }
    engine = Mock(pins=pools, seals=Seals(pools, [shard]))
    for plane, table in tables.items():
        engine.seals.add(plane, list(table.values()))
    room = 2 * sum(array.nbytes for array in memory) + 2**28
    stores = open_stores(TierSettings(room, str(path), room), blocks.shape, exposure)
    saver = Saver(engine, [shard], blocks, stores)
    saver.add(CachedSequence("", Prefix(tokens), [length], lambda _: (length, tables)))
    await saver.flush()
    copies, plain = [array.copy() for array in memory], path / "plain"
    with plain.open("wb") as file:
        file.writelines(array.data for array in memory)
    os.sync()

    def copy() -> None:
        for array, source in zip(memory, copies, strict=True):
            array[:] = source

    def read() -> None:
        with plain.open("rb", 0) as file:
            for array in memory:
                file.readinto(array.data)

    def forget_files() -> None:
        for each in filter(Path.is_file, path.rglob("*")):
            with each.open("rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    cases: list[tuple[str, int, Callable[[], None], Callable[[], None], PageStore | None]] = [
        ("host", 0, copy, lambda: None, store),
        ("host, staged as for vLLM", 0, copy, lambda: None, None),
        ("disk, in the page cache", 1, read, lambda: None, store),
        ("disk, cold", 1, read, forget_files, store),
    ]
    size = sum(array.nbytes for array in memory)
    for case, tier, bare, prepare, shard.host_store in cases:
        loader, ours, theirs = Loader(engine, [shard], blocks, stores[tier : tier + 1]), [], []
        reservation = Reservation("", Prefix(tokens), length, {}, tables)
        for _ in range(rounds):
            prepare()
            began = time.perf_counter()
            bare()
            theirs.append(time.perf_counter() - began)
            for array in memory:
                array[::512] = 0  # So that the digests show that every page was loaded.
            prepare()
            began = time.perf_counter()
            hit = await loader.find(tokens, b"", length)
            if hit.length != length or not await loader.load(hit, reservation, 0):
                raise RuntimeError(f"the load from {case} failed")
            ours.append(time.perf_counter() - began)
        await loader.close()
        rates = " and ".join(f"{size / statistics.median(each) / 1e9:.2f}" for each in (theirs, ours))
        ratios = [bare / load for bare, load in zip(theirs, ours, strict=True)]
        print(f"{name}; {case}: plain and tier {rates} GB/s; ratio: {spread(ratios)}")
    await saver.close()


@app.command()
def load(megabytes: int = 512, rounds: int = 5) -> None:
    """A lookup and a verified load into scattered pages, beside one plain copy or read of as many bytes."""
    for name, model in MODELS.items():
        with folder() as path:
            uvloop.run(time_loads(name, model, megabytes, rounds, path))


@app.command()
def start(pages: int = 100_000, pages_a_file: int = 1, rounds: int = 3) -> None:
    """From a worker's start to its first answer, with an empty and a filled folder. The model is tiny."""

    async def seconds(model: Path, path: Path) -> float:
        began = time.perf_counter()
        async with serving(str(model), cache_tokens=1024, **on_disk(path)) as (router, _):
            await sessions.ask(router, sessions.text(40, random.Random()), "start", 1)
            return time.perf_counter() - began

    async def measure(path: Path) -> None:
        model = write_tiny_model("v32", path / "model")
        async with serving(str(model), cache_tokens=1024, **on_disk(path / "filled")) as (_, worker):
            assert worker._tiering
            (store,) = worker._tiering.stores
            data = np.zeros(pages_a_file * store.shape.nbytes, np.uint8)
            for _ in range(pages // pages_a_file):
                found = store.find(os.urandom(16 * pages_a_file))
                if not store.write(found, range(pages_a_file), bytes(16 * pages_a_file), data):
                    raise RuntimeError("a page was not stored")
        taken = [[await seconds(model, path / name) for name in ("empty", "filled")] for _ in range(rounds)]
        empty, filled = map(statistics.median, zip(*taken, strict=True))
        print(f"start: {empty:.2f} s with an empty folder, {filled:.2f} s with {pages:,} pages")

    with folder() as path:
        uvloop.run(measure(path))


if __name__ == "__main__":
    app()
