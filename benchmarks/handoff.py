"""A whole handoff of sealed 64 KiB pages, beside a raw NIXL READ of the same pages.

Source and sink are two processes. Both ways move the same scattered pages into the same scattered pages, in
turn. The handoff is timed from before its lease opens until its commit is confirmed, digests included.
"""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch
import typer
import uvloop
from prometheus_client import CollectorRegistry

from transfer.handoff.handoffs import Handoffs
from transfer.pages.digester import LocalDigester
from transfer.pages.layout import Layout, PageTable, Plane, Role
from transfer.pages.pool import PagePool
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Pins, PrefillJob, Progress, Reservation
from transfer.pages.seals import Pages, Seals
from transfer.pages.store import PageStore
from transfer.protocol.handshake import ShardInfo
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.channels import open_server
from transfer.rpc.credentials import Credentials
from transfer.transports.shard import LocalShard

PLANE = Plane("kv", Role.KV, page_tokens=16, page_bytes=64 << 10, format="random")
SETTINGS = HandoffSettings(credentials=Credentials("benchmark"), transport="nixl")


class SealedPages:
    """Stands where an engine would, with one sequence whose pages are computed already."""

    def __init__(self, count: int, seed: int) -> None:
        self.layout = Layout((PLANE,))
        self.identity: Mapping[str, str] = {}
        pool = PagePool(2 * count)
        self.pins: Mapping[str, Pins] = {PLANE.name: pool}
        self.table: PageTable = dict(enumerate(random.Random(seed).sample(pool.allocate(2 * count), count)))
        self.store = PageStore.allocate(self.layout, {PLANE.name: pool.size}, torch.device("cpu"))
        self.seals = Seals(self.pins, [LocalDigester(self.store)])
        self.memory = self.store.segments[PLANE.name][0]
        self.memory.view(torch.int64).random_(generator=torch.Generator().manual_seed(seed))

    def prefill(self, job: PrefillJob) -> None:
        progress = Progress(len(job.prefix), {PLANE.name: self.table}, cached_tokens=len(job.prefix))
        asyncio.get_running_loop().call_soon(job.on_progress, progress)

    def cancel(self, id: str) -> None:
        """A job ends as soon as it starts."""

    def recheck(self, pages: Pages) -> None:
        """It has nothing to compute them from."""

    def quarantine(self, reservation: Reservation) -> None:
        """The pages are never handed to anyone else."""

    release = quarantine

    def refuse_oversized(self) -> None:
        """Nothing waits for pages here."""


def run_source(count: int, pipe: Connection) -> None:
    async def serve() -> None:
        engine = SealedPages(count, seed=1)
        shard = LocalShard(engine.store, SETTINGS)
        server, address = open_server(SETTINGS.host, SETTINGS.credentials)
        Handoffs("source", engine, [shard], SETTINGS, CollectorRegistry()).serve(server, working=lambda: True)
        await server.start()
        pipe.send((address, shard.info, list(engine.table.values())))
        await server.wait_for_termination()

    uvloop.run(serve())


class Rates(NamedTuple):
    """In GB/s."""

    raw: float
    handoff: float

    @property
    def ratio(self) -> float:
        return self.handoff / self.raw


async def compare(count: int, turns: int, address: str, source: ShardInfo, theirs: list[int]) -> Rates:
    engine = SealedPages(count, seed=2)
    shard = LocalShard(engine.store, SETTINGS)
    handoffs = Handoffs("sink", engine, [shard], SETTINGS, CollectorRegistry())
    length = count * PLANE.page_tokens
    reservation = Reservation(
        "r", Prefix(range(length)), length, {PLANE.name: {}}, {PLANE.name: engine.table}
    )

    async def reserve() -> Reservation:
        return reservation

    raw = RawReader(engine.memory, source, np.array(theirs), np.array(list(engine.table.values())))
    rates: dict[str, list[float]] = {"raw NIXL READ": [], "handoff": []}
    gigabytes = count * PLANE.page_bytes / 1e9
    for _ in range(turns + 1):
        for name, measured in rates.items():
            # Or a read that moved nothing would still pass its digests.
            engine.memory[:, 0] = 0
            started = time.perf_counter()
            raw.read() if name != "handoff" else await handoffs.pull(address, length, reserve)
            measured.append(gigabytes / (time.perf_counter() - started))
    await handoffs.close()
    shard.close()
    # The first turn connects, and seals the source's pages.
    return Rates(*(statistics.median(measured[1:]) for measured in rates.values()))


class RawReader:
    """NIXL at its best: its public API, prepared descriptors, one request for all pages, a spinning wait."""

    def __init__(self, memory: torch.Tensor, source: ShardInfo, theirs: np.ndarray, ours: np.ndarray) -> None:
        from nixl import nixl_agent, nixl_agent_config

        assert source.nixl
        self._agent = agent = nixl_agent("raw", nixl_agent_config(enable_prog_thread=False))
        agent.register_memory(memory)
        agent.add_remote_agent(source.nixl.metadata)

        def prepare(name: str, address: int) -> object:
            rows = np.array([(address, PLANE.page_bytes, 0, PLANE.page_bytes, len(memory))], dtype=np.uint64)
            return agent.prep_xfer_dlist(name, rows, "DRAM")

        self._local = prepare("", memory.data_ptr()), ours.astype(np.int32)
        self._remote = prepare(source.id, source.nixl.segments[0].address), theirs.astype(np.int32)

    def read(self) -> None:
        handle = self._agent.make_prepped_xfer("READ", *self._local, *self._remote)
        state = self._agent.transfer(handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        handle.release()
        if state != "DONE":
            raise RuntimeError("the raw read failed")


def run_sink(count: int, turns: int, pipe: Connection) -> Rates:
    torch.set_num_threads(1)
    return uvloop.run(compare(count, turns, *pipe.recv()))


def measure(pages: int = 4096, turns: int = 21) -> Rates:
    """One round, between two new processes: the medians of so many turns. The default is 256 MiB."""
    spawning = multiprocessing.get_context("spawn")
    here, there = spawning.Pipe()
    source = spawning.Process(target=run_source, args=(pages, there))
    source.start()
    there.close()
    try:
        with ProcessPoolExecutor(1, spawning) as sink:
            return sink.submit(run_sink, pages, turns, here).result()
    finally:
        source.kill()
        source.join()


def main(pages: int = 4096, rounds: int = 3, turns: int = 21) -> None:
    ratios = []
    for _ in range(rounds):
        ratios.append((rates := measure(pages, turns)).ratio)
        print(f"raw NIXL READ {rates.raw:.2f} GB/s, handoff {rates.handoff:.2f} GB/s: {rates.ratio:.2f}")
    print(f"ratio {statistics.median(ratios):.2f} (median of {rounds} rounds of {pages} pages)")


if __name__ == "__main__":
    typer.run(main)
