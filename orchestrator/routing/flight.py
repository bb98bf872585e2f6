"""One request as its router sees it, across every attempt to serve it."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from orchestrator.routing.link import Link
from orchestrator.routing.marks import Marks
from orchestrator.routing.policy import Need
from orchestrator.routing.suspicion import SUSPECT
from workers.api.request import Finish, Output, Request

MAX_UNREAD = 1024
"""A request whose reader is this many outputs behind leaves its worker until the reader catches up."""


class Flight:
    """Implements `OutputStream`. Keeps the answer's tokens, from which any worker can go on."""

    def __init__(
        self,
        request: Request,
        *,
        on_caught_up: Callable[["Flight"], None],
        on_close: Callable[["Flight"], None],
    ) -> None:
        self.request = request
        self.failed_on: list[str] = []
        """The id of the decode worker of each failed attempt."""
        self.strikes = 0
        """The attempts that have failed since the last token."""
        self.pool_size = 0
        """The most decode workers that it has had to choose from. Pools are scaled, so no setting tells."""
        self.fingerprint: str | None = None
        """That of the worker that began the answer. One with other weights or types would give another."""
        self.paused = False
        self.marks: Marks = ()
        self._tokens = list(request.generated)
        self._unread: deque[Output] = deque()
        self._reader: asyncio.Future[None] | None = None
        self._ended = False
        self._on_caught_up = on_caught_up
        self._on_close = on_close

    @property
    def backlog(self) -> int:
        return len(self._unread)

    @property
    def need(self) -> Need:
        request = self.request
        session = hash((request.salt, request.session)) if request.session else None
        length = len(request.prompt) + len(self._tokens) + 1
        return Need(length, self.marks, session, avoid=self.failed_on, fingerprint=self.fingerprint)

    def attempt(self, attempt_id: str, *, moved: bool) -> Request:
        """What to ask of a worker, for the rest of the answer."""
        # Other suspects wait for a trial to end, so it does not queue.
        priority = self.request.priority - (self.strikes >= SUSPECT)
        return replace(
            self.request, id=attempt_id, generated=tuple(self._tokens), moved=moved, priority=priority
        )

    def deliver(self, output: Output) -> bool:
        """Pass an output to the reader. Returns whether the worker should go on."""
        output.request_id = self.request.id
        if self._tokens:
            output.cached_tokens = 0  # A later attempt's count is not the request's.
        if output.token is not None:
            self._tokens.append(output.token)
            self.strikes = 0
        self._unread.append(output)
        self._wake()
        if output.finish is not None:
            self._ended = True
            return False
        self.paused = len(self._unread) >= MAX_UNREAD
        return not self.paused

    def fail(self, reason: str) -> None:
        self.deliver(Output(self.request.id, None, Finish.ERROR, error=reason))

    def close(self) -> None:
        self._ended = True
        self._unread.clear()
        self._wake()
        self._on_close(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while not self._unread:
            if self._ended:
                raise StopAsyncIteration
            if self.paused:
                self.paused = False
                self._on_caught_up(self)
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self._unread.popleft()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


@dataclass(slots=True)
class Attempt:
    id: str
    flight: Flight
    decode: Link
    source: Link | None
    """The source whose load it counts toward, until its first output."""
    answered: bool = False
    moving: bool = False
