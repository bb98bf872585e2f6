"""Takes a probe through a worker's engine, by the path of any request."""

import asyncio
from collections.abc import Sequence
from functools import partial

from transfer.handoff.handoffs import Handoffs
from transfer.handoff.peer import HandoffFailed
from transfer.rpc.tracing import Origin
from workers.api.engine import Engine
from workers.api.request import Output, Request
from workers.server.probing.answers import Answer, is_broken

DEADLINE_SECONDS = 60.0


class ProbeRunner:
    def __init__(self, engine: Engine, handoffs: Handoffs) -> None:
        self._engine = engine
        self._handoffs = handoffs
        self.needs_handoff = engine.needs_handoff
        self._outputs: dict[str, asyncio.Queue[Output]] = {}

    def deliver(self, outputs: Sequence[Output]) -> None:
        if self._outputs:
            for output in outputs:
                if queue := self._outputs.get(output.request_id):
                    queue.put_nowait(output)

    async def answer(self, probe: Request, source: str | None = None) -> Answer | None:
        """With `source`, the worker at that address computes the prompt. None if the probe could not run."""
        answer: list[Output] = []
        queue = self._outputs[probe.id] = asyncio.Queue()
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                await self._start(probe, source)
                while not (answer and answer[-1].finish):
                    answer.append(await queue.get())
        except (TimeoutError, HandoffFailed):
            return None
        finally:
            del self._outputs[probe.id]
            self._engine.cancel(probe.id)
        # A step may fail for another sequence's sake.
        return None if answer[-1].error and not is_broken(answer) else answer

    async def _start(self, probe: Request, source: str | None) -> None:
        committed = None
        if source:
            reserve, origin = partial(self._engine.reserve, probe), Origin(probe.id, tenant=probe.tenant)
            committed = await self._handoffs.pull(
                source, len(probe.prompt) - 1, reserve, probe.priority, origin
            )
        self._engine.add(probe, committed)
