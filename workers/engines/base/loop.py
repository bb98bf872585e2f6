"""The step loop, for an engine that has none of its own. Its only clock is the event loop's."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


class StepLoop:
    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self._waiting: tuple[asyncio.AbstractEventLoop, float] | None = None

    @property
    def step_seconds(self) -> float:
        """For how long `wait_for_model` has waited; 0 if it does not."""
        if self._waiting is None:
            return 0.0
        clock, began = self._waiting
        return clock.time() - began

    def wake(self) -> None:
        self._changed.set()

    async def run(self, flush: Callable[[], None], step: Callable[[], Awaitable[bool]]) -> None:
        """Until cancelled. `step` returns False if nothing can happen before the next `wake`."""
        while True:
            self._changed.clear()
            flush()
            if not await step():
                await self._changed.wait()

    async def wait_for_model(self, work: Awaitable[T]) -> T:
        """Await work that runs off the event loop, and time it, so that a hang shows."""
        clock = asyncio.get_running_loop()
        self._waiting = clock, clock.time()
        try:
            return await work
        finally:
            self._waiting = None
