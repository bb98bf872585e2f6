"""Times the fences and digests that handoffs wait for. They cannot be given up, so a hang must show."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class DeviceWaits:
    def __init__(self) -> None:
        self._began: dict[object, tuple[asyncio.AbstractEventLoop, float]] = {}

    @property
    def longest_seconds(self) -> float:
        """For how long the oldest has gone on; 0 if there is none."""
        return next((clock.time() - began for clock, began in self._began.values()), 0.0)

    async def timed(self, work: Awaitable[T]) -> T:
        key, clock = object(), asyncio.get_running_loop()
        self._began[key] = clock, clock.time()
        try:
            return await work
        finally:
            del self._began[key]
