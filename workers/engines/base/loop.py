"""The step loop, for an engine that has none of its own. Its only clock is the event loop's."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from workers.api.work import Work

T = TypeVar("T")


class StepLoop:
    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self._waiting: tuple[asyncio.AbstractEventLoop, float] | None = None
        self._uncounted_seconds = 0.0
        self.work = Work()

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

    async def wait_for_model(self, result: Awaitable[T]) -> T:
        """Await what runs off the event loop, and time it, so that a hang shows."""
        clock = asyncio.get_running_loop()
        self._waiting = clock, clock.time()
        try:
            return await result
        finally:
            self._uncounted_seconds += self.step_seconds
            self._waiting = None

    def count_step(self, spans: Collection[tuple[int, int]], *, has_probe: bool = False) -> None:
        """A step has ended. `spans` has, for each sequence, the tokens computed and its length with them.

        A probe's part of a step's time cannot be told, so a step with one is left out whole.
        """
        if not has_probe:
            self.work += Work.of_step(self._uncounted_seconds, spans)
        self._uncounted_seconds = 0.0
