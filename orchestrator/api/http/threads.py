"""Threads for the work on requests' bodies, shared fairly among keys."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_BYTES_PER_SECOND = 32 * 1024
"""A body lets smaller ones pass it for a second for each this many bytes, so none waits for ever."""


class FairThreads:
    """Keys alternate. Work that is cancelled before it starts is dropped at once, with its body."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, name)
        self._free = count
        self._waiting: dict[str, dict[asyncio.Future[None], float]] = {}
        """For each tenant, in the order in which they are served, the rank of each waiter."""

    async def run(self, tenant: str, size: int, work: Callable[[], T]) -> T:
        await self._acquire(tenant, size)
        running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        # A thread cannot be interrupted, so it stays taken after its caller has gone.
        running.add_done_callback(self._on_done)
        try:
            return await asyncio.shield(running)
        finally:
            del running  # A failure's traceback holds this frame, and the cycle would keep the body alive.

    def _on_done(self, running: asyncio.Future[T]) -> None:
        running.exception()  # Or asyncio would log the failure of work whose caller has gone.
        self._release()

    async def _acquire(self, tenant: str, size: int) -> None:
        if self._free:
            self._free -= 1
            return
        waiter = asyncio.get_running_loop().create_future()
        waiters = self._waiting.setdefault(tenant, {})
        waiters[waiter] = time.monotonic() + size / _BYTES_PER_SECOND
        try:
            await waiter
        except asyncio.CancelledError:
            waiters.pop(waiter, None)
            if not waiter.cancelled():
                self._release()
            raise

    def _release(self) -> None:
        while self._waiting:
            tenant = next(iter(self._waiting))
            if waiters := self._waiting.pop(tenant):
                self._waiting[tenant] = waiters
                waiter = min(waiters, key=waiters.__getitem__)
                del waiters[waiter]
                if not waiter.cancelled():
                    waiter.set_result(None)
                    return
        self._free += 1
