"""Runs an engine's first steps, which compile kernels, before any limit on a step's time applies."""

import asyncio
import logging
import time
from collections.abc import Sequence

from transfer.transports.shard import Shard
from workers.api.engine import Engine
from workers.api.request import Output, Request

log = logging.getLogger(__name__)


class WarmUp:
    def __init__(self, engine: Engine, shards: Sequence[Shard]) -> None:
        self._engine = engine
        self._shards = shards
        self._endings: dict[str, asyncio.Future[None]] = {}

    def deliver(self, outputs: Sequence[Output]) -> None:
        if self._endings:
            for output in outputs:
                # One that fails, as for want of a tokenizer, tells nothing about other requests.
                if output.finish and (ending := self._endings.pop(output.request_id, None)):
                    ending.set_result(None)

    async def run(self) -> None:
        """The engine must be running."""
        log.info("warming up, which takes minutes if the kernels are not in the cache")
        began = time.monotonic()
        for batch in self._engine.warm_up_batches:
            await asyncio.wait([self._start(request) for request in batch])
        for plane in self._engine.layout.planes:
            await asyncio.gather(*(shard.digests(plane.name, [0]) for shard in self._shards))
        log.info("warmed up in %.1f s", time.monotonic() - began)

    def _start(self, request: Request) -> asyncio.Future[None]:
        ending = self._endings[request.id] = asyncio.get_running_loop().create_future()
        self._engine.add(request)
        return ending
