"""One request as its router sees it, across every attempt to serve it."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

from orchestrator.routing.connection import WorkerConnection
from orchestrator.routing.isolation import ISOLATE_AFTER, max_sources
from orchestrator.routing.policy import RouteQuery
from orchestrator.routing.room import Ticket
from orchestrator.routing.short_hashes import ShortHashes
from orchestrator.routing.states import ENDED, State
from orchestrator.routing.timeline import Timeline
from workers.api.request import Output, Request
from workers.api.status import WorkerStatus

MAX_UNREAD = 1024
"""A request whose reader is this many outputs behind leaves its worker until the reader catches up."""


class KeptPages(NamedTuple):
    """What a leaving worker keeps of a moved request, until that attempt is cancelled."""

    worker: WorkerConnection
    attempt_id: str


class RoutedRequest:
    """Implements `OutputStream`. Keeps the answer's tokens, from which any worker can go on."""

    decode: WorkerConnection
    """The worker of the latest attempt. Unset before the first."""

    def __init__(
        self,
        request: Request,
        *,
        on_caught_up: Callable[["RoutedRequest"], None],
        on_close: Callable[["RoutedRequest"], None],
    ) -> None:
        self.request = request
        self.state = State.HASHING
        """Only `RequestTable.advance` changes it."""
        self.deadline: asyncio.TimerHandle | None = None
        """Ends the wait in the present state."""
        self.hashes: ShortHashes = ()
        self.timeline = Timeline()
        self.ticket = Ticket(rank=request.rank)
        self.awaits_poll = False
        """It has failed on every decode worker, so a poll must first show that one is still healthy."""
        self.target: WorkerConnection | None = None
        """While it is moving: the worker that keeps a place for it."""
        self.attempt_id = ""
        """The id under which `decode` knows the request."""
        self.source: WorkerConnection | None = None
        """The source whose load it counts toward, until the attempt's first output."""
        self.kept: KeptPages | None = None
        """From a move until the next token."""
        self.failed_on: list[str] = []
        """The id of the decode worker of each failed attempt."""
        self.failed_sources: list[str] = []
        """The first source of each attempt that failed on a decode worker that needs a handoff."""
        self.awaited_source: str | None = None
        """The last of those, until a poll has shown whether it is still there."""
        self.failures_in_a_row = 0
        """The attempts that have failed since the last token."""
        self.pool_size = 0
        """The most decode workers that it has had to choose from. Pools are scaled, so no setting tells."""
        self.begun_on: WorkerStatus | None = None
        """The worker that began the answer. One with other weights or types would give another."""
        self.computed_by: set[str] = set()
        """The decode worker and the first source of each attempt that has given tokens."""
        self._tokens = list(request.generated)
        self._unread: deque[Output] = deque()
        self._reader: asyncio.Future[None] | None = None
        self._on_caught_up = on_caught_up
        self._on_close = on_close

    @property
    def backlog(self) -> int:
        return len(self._unread)

    @property
    def needs_isolation(self) -> bool:
        return self.failures_in_a_row >= ISOLATE_AFTER

    @property
    def query(self) -> RouteQuery:
        request = self.request
        session = hash((request.salt, request.session)) if request.session else None
        length = len(request.prompt) + len(self._tokens) + 1
        return RouteQuery(
            length,
            self.hashes,
            session,
            self.failed_on + self.failed_sources,
            self.begun_on,
            features=request.features,
            tokens=length - 2,
            max_sources=0 if self.scores_prompt else max_sources(self.failures_in_a_row),
            ticket=self.ticket,
        )

    @property
    def scores_prompt(self) -> bool:
        return self.request.scores_prompt and not self._tokens

    def remainder(self) -> Request:
        """What to ask of a worker, for the rest of the answer."""
        return replace(
            self.request,
            id=self.attempt_id,
            generated=tuple(self._tokens),
            moved=self.kept is not None,
            # Other isolated requests wait for this one's first output, so it goes ahead of its tenant's.
            priority=self.request.priority - self.needs_isolation,
        )

    def clear_deadline(self) -> None:
        if self.deadline:
            self.deadline.cancel()
            self.deadline = None

    def deliver(self, output: Output) -> bool:
        """Pass an output to the reader. Returns whether the reader can take more."""
        output.request_id = self.request.id
        if self._tokens:
            output.cached_tokens = 0  # A later attempt's count is not the request's.
        if output.token is not None:
            self._tokens.append(output.token)
            self.failures_in_a_row = 0
        self._unread.append(output)
        self._wake()
        return len(self._unread) < MAX_UNREAD

    def close(self) -> None:
        if self.state is not State.CLOSED:
            self._unread.clear()
            self._wake()
            self._on_close(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while not self._unread:
            if self.state in ENDED:
                raise StopAsyncIteration
            if self.state is State.PAUSED:
                self._on_caught_up(self)
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self._unread.popleft()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
