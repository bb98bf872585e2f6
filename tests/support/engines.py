"""Drives torch engines in this process, and hands pages from one to another by copying."""

import asyncio
import random
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count

from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Committed, PrefillJob
from workers.api.config import EngineConfig
from workers.api.request import Request, Sampling
from workers.engines.torch.engine import TorchEngine

_ids = count()


def random_tokens(length, seed=0, vocabulary=256):
    return random.Random(f"{seed} {length}").choices(range(3, vocabulary), k=length)


def request(prompt, max_tokens=8, sampling=None, **fields):
    """A request with a fresh id; greedy and with logprobs unless `sampling` is given."""
    return Request(
        f"r{next(_ids)}", prompt, max_tokens, sampling or Sampling(temperature=0, logprobs=0), **fields
    )


@dataclass
class Answer:
    outputs: list

    @property
    def tokens(self):
        return [output.token for output in self.outputs]

    @property
    def logprobs(self):
        return [output.logprob for output in self.outputs]

    @property
    def bits(self):
        """What deterministic mode promises to keep."""
        return [(output.token, output.logprob, output.top_logprobs) for output in self.outputs]

    @property
    def cached_tokens(self):
        return self.outputs[0].cached_tokens

    @property
    def finish(self):
        return self.outputs[-1].finish


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.queues = defaultdict(asyncio.Queue)

    def emit(self, outputs):
        for output in outputs:
            self.queues[output.request_id].put_nowait(output)

    async def generate(self, request, committed=None):
        self.engine.add(request, committed)
        outputs = []
        while not outputs or not outputs[-1].finish:
            outputs.append(await self.queues[request.id].get())
        return Answer(outputs)

    async def generate_all(self, requests):
        return await asyncio.gather(*map(self.generate, requests))

    async def prefill(self, prefix):
        """Run a job, and return its pinned tables and its cached tokens. Raises RuntimeError if it fails."""
        done = asyncio.get_running_loop().create_future()

        def on_progress(progress):
            if progress.length == len(prefix):
                for name, table in progress.tables.items():
                    self.engine.pins[name].pin(list(table.values()))
                done.set_result(
                    ({name: dict(table) for name, table in progress.tables.items()}, progress.cached_tokens)
                )

        self.engine.prefill(
            PrefillJob(
                f"j{next(_ids)}",
                prefix,
                0,
                on_progress,
                lambda why: done.set_exception(RuntimeError(repr(why))),
            )
        )
        return await done

    def unpin(self, tables):
        for name, table in tables.items():
            self.engine.pins[name].unpin(list(table.values()))

    def assert_idle(self):
        stats = self.engine.stats()
        assert (stats.running, stats.waiting) == (0, 0)
        assert (stats.pages.live, stats.pages.pinned, stats.pages.quarantined) == (0, 0, 0)
        assert stats.pages.total == sum(pool.size for pool in self.engine.pins.values())


@asynccontextmanager
async def running(model, **settings):
    """A `Driver` on a running engine. `settings` are `EngineConfig`'s; by default float32 on the CPU."""
    settings = {"dtype": "float32", "device": "cpu", "cache_tokens": 4096} | settings
    driver = Driver(TorchEngine(EngineConfig(str(model), **settings)))
    loop, body = asyncio.create_task(driver.engine.run(driver.emit)), asyncio.current_task()
    # A crash of the engine must fail the test, not leave it waiting.
    loop.add_done_callback(lambda _: loop.cancelled() or body.cancel())
    try:
        yield driver
    finally:
        loop.cancel()
        with suppress(asyncio.CancelledError):
            await loop


async def hand_off(source, sink, request, tamper=None):
    """Prefill on one driver and generate on another. `tamper(plane, data) -> data` sees the bytes between."""
    reservation = await sink.engine.reserve(request)
    tables, cached = await source.prefill(
        Prefix(reservation.prefix.tokens[: reservation.length], request.salt)
    )
    source.engine.store.fence()()
    sink.engine.store.fence()()
    for name, empty in reservation.empty.items():
        if empty:
            data = source.engine.store.gather(name, [tables[name][index] for index in empty])
            sink.engine.store.scatter(name, list(empty.values()), tamper(name, data) if tamper else data)
    source.unpin(tables)
    return await sink.generate(request, Committed(reservation, cached))
