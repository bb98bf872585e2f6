"""A router's open requests: the memory that they hold together, and how one is ended from outside."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.types import Receive

from orchestrator.api.http.sender import EventStream
from orchestrator.routing.backend import OutputStream, Overloaded, Unavailable

STALLED_SECONDS = 1.0
"""A client that has sent or read nothing for this long is the first to go when there is no room."""
_ADMITTED_SHARE = 2 / 3
"""Of the queue's memory. The rest is left for the answers to grow."""
_NO_MEMORY = "Too many large requests are open on this router. Retry shortly."
_NOT_READ = "The stream was not being read, and its place in the queue was needed. Retry, and read it."
_STOPPING = "The server is stopping, and could not finish this request. Retry it."


class HungUp(Exception):
    """The client has gone, or has been given up halfway through a reply that it did not read."""


class _Budget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self.sizes: Counter[str] = Counter()

    def largest_tenant(self) -> str:
        return self.sizes.most_common(1)[0][0]


class OpenRequest:
    def __init__(self, tenant: str, budget: _Budget) -> None:
        self.tenant = tenant
        self.budget = budget
        self.size = 0
        """The bytes that it counts for. Only `OpenRequests` changes it."""
        self.received_at: float | None = time.monotonic()
        """When the latest bytes of its body came. None once all have."""
        self.streams: Sequence[OutputStream] = ()
        self.events: EventStream | None = None
        self.replying = False
        """Whether a whole reply is being sent, which no error can follow."""
        self.cause: Exception | None = None
        """Why it was ended."""
        self.watcher: asyncio.Task[None] | None = None
        task = asyncio.current_task()
        assert task
        self.task = task

    def stalled(self, now: float) -> bool:
        since = self.events.blocked_since if self.events else self.received_at
        return since is not None and now - since >= STALLED_SECONDS


class OpenRequests:
    """When memory runs out, the key that holds the most gives way, so no key can shut out another."""

    def __init__(self, body_bytes: int, queue_bytes: int) -> None:
        """Two budgets, so that no upload ends a request that is being answered."""
        self._bodies, self._queue = _Budget(body_bytes), _Budget(queue_bytes)
        self._requests: dict[OpenRequest, None] = {}
        self._stopping = False

    def set_budgets(self, body_bytes: int, queue_bytes: int) -> None:
        self._bodies.max_bytes, self._queue.max_bytes = body_bytes, queue_bytes

    @contextmanager
    def open(self, tenant: str, *, last_write: bool = False) -> Iterator[OpenRequest]:
        """If the request is ended, whatever the block awaits is cancelled, and the block raises the cause.

        `last_write` is for what is left to send of an ended request, which even a stopping router admits.
        """
        if self._stopping and not last_write:
            raise Unavailable(_STOPPING)
        request = OpenRequest(tenant, self._bodies)
        self._requests[request] = None
        try:
            yield request
        except asyncio.CancelledError:
            if request.cause is None or request.task.uncancel():
                raise
            raise HungUp if request.replying else request.cause from None
        finally:
            self._forget(request)
            request.cause = None  # Its traceback would keep the body alive until the next collection.

    def resize(self, request: OpenRequest, size: int) -> None:
        """Raises `Overloaded` if this is the one to give way."""
        if request not in self._requests:  # It has been ended, and has yet to notice.
            return
        self._count(request, size)
        budget = request.budget
        while budget.size > budget.max_bytes:
            tenant, now = budget.largest_tenant(), time.monotonic()
            held = (r for r in self._requests if r.budget is budget and r.tenant == tenant and r.size)
            victim = max(held, key=lambda each: (each.stalled(now), each.size))
            if victim is request:
                self._count(request, 0)
                raise Overloaded(_NO_MEMORY)
            self._end(victim, Overloaded(_NO_MEMORY))

    def grow(self, request: OpenRequest, size: int) -> None:
        self.resize(request, request.size + size)

    def enqueue(self, request: OpenRequest, size: int) -> None:
        """From now on it counts against the queue's budget. Raises `Overloaded`."""
        self._count(request, 0)
        request.budget = queue = self._queue
        self._count(request, size)
        if queue.size > _ADMITTED_SHARE * queue.max_bytes and queue.largest_tenant() == request.tenant:
            raise Overloaded(_NO_MEMORY)
        self.resize(request, size)

    def end_on_hang_up(self, request: OpenRequest, receive: Receive) -> None:
        """Call it once the body has been read."""

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._end(request, HungUp())

        request.received_at, request.watcher = None, asyncio.create_task(watch())

    def end_unread_stream(self) -> bool:
        """Free the places in the queue of one request whose client does not read, if there is one."""
        now = time.monotonic()
        for request in self._requests:
            if request.streams and request.stalled(now):
                self._end(request, Overloaded(_NOT_READ))
                return True
        return False

    def stop(self) -> None:
        """End them all, and refuse any more."""
        self._stopping = True
        for request in list(self._requests):
            self._end(request, Unavailable(_STOPPING))

    def _end(self, request: OpenRequest, cause: Exception) -> None:
        if request in self._requests:
            self._forget(request)
            request.cause = cause
            request.task.cancel()

    def _forget(self, request: OpenRequest) -> None:
        self._requests.pop(request, None)
        self._count(request, 0)
        for stream in request.streams:
            stream.close()
        if request.watcher:
            request.watcher.cancel()

    def _count(self, request: OpenRequest, size: int) -> None:
        request.budget.sizes[request.tenant] += size - request.size
        request.budget.size += size - request.size
        request.size = size
