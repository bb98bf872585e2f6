"""A request's life on a decode worker: handoff, retries, decoding, a move, cancellation."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from transfer.handoff.handoffs import Handoffs
from transfer.handoff.peer import HandoffFailed
from transfer.pages.reservations import Committed, Holding
from transfer.protocol.messages import Cause
from transfer.rpc.tasks import Tasks
from workers.api.engine import Engine
from workers.api.request import Finish, Output, Request
from workers.server.request_log import CANCELLED, RequestLog
from workers.server.retry import next_source

log = logging.getLogger(__name__)

Reply = Callable[[Output], None]


class Requests:
    """The worker owns a request from its start, so one cancel frees its pages here and on its source."""

    def __init__(
        self, engine: Engine, handoffs: Handoffs, min_handoff_tokens: int, address: str = ""
    ) -> None:
        """`address` is where sources can fetch the pages that this worker holds."""
        self._address = address
        self._engine = engine
        self._handoffs = handoffs
        self._min_handoff_tokens = min_handoff_tokens
        self._replies: dict[str, Reply] = {}
        self._logs: dict[str, RequestLog] = {}
        self._pulling: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    def __len__(self) -> int:
        return len(self._replies)

    @property
    def pulling(self) -> int:
        """How many requests the engine does not have yet."""
        return len(self._pulling)

    def start(self, request: Request, sources: Sequence[str], reply: Reply) -> None:
        if request.id in self._replies:
            reply(Output(request.id, None, Finish.ERROR, error="the request's id is in use"))
        else:
            self._replies[request.id] = reply
            self._logs[request.id] = RequestLog(request)
            self._pulling[request.id] = self._tasks.spawn(self._admit(request, sources))

    def move(self, id: str) -> None:
        """Stop a request that is decoding. It is ours until it is cancelled, so that we stay for it."""
        if id in self._logs and id not in self._pulling and not self._engine.set_aside(id):
            self._engine.cancel(id)
            self.deliver([Output(id, None, Finish.MOVED)])

    def cancel(self, id: str, outcome: str = CANCELLED) -> None:
        if self._replies.pop(id, None) is None:
            return
        if request_log := self._logs.pop(id, None):
            request_log.end(outcome)
        if task := self._pulling.pop(id, None):
            task.cancel()
        else:
            self._engine.cancel(id)

    def cancel_all(self, reply: Reply) -> None:
        """Cancel the requests that answer through `reply`."""
        for id in [id for id, other in self._replies.items() if other == reply]:
            self.cancel(id)

    def fail_all(self, error: str) -> None:
        for id in list(self._replies):
            self._fail(id, error)

    def deliver(self, outputs: list[Output]) -> None:
        replies = self._replies
        for output in outputs:
            if reply := replies.get(output.request_id):
                reply(output)
                if output.finish:
                    self._logs.pop(output.request_id).end(output.finish)
                    if output.finish is not Finish.MOVED:
                        del replies[output.request_id]

    def _fail(self, id: str, error: str) -> None:
        self._replies[id](Output(id, None, Finish.ERROR, error=error))
        self.cancel(id, Finish.ERROR)

    async def _admit(self, request: Request, sources: Sequence[str]) -> None:
        try:
            self._engine.add(request, await self._pull(request, sources))
        except Exception as error:
            log.exception("request %r could not start", request.id)
            self._fail(request.id, f"the worker could not start the request: {error}")
        else:
            self._pulling.pop(request.id, None)

    async def _pull(self, request: Request, sources: Sequence[str]) -> Committed | None:
        """None means that the engine computes the prompt."""
        failures: list[tuple[str, Cause]] = []
        origin = self._logs[request.id].origin
        while (source := next_source(sources, failures)) is not None:
            kept = request.moved and source == sources[0]
            if (lacking := self._engine.uncached(request)) < (1 if kept else self._min_handoff_tokens):
                break
            try:
                reserve = partial(self._engine.reserve, request)
                holding = None if kept else self._holding(request, lacking)
                return await self._handoffs.pull(source, lacking, reserve, request.priority, origin, holding)
            except HandoffFailed as failure:
                log.warning("request %r: the handoff from %s failed: %r", request.id, source, str(failure))
                failures.append((source, failure.cause))
        return None

    def _holding(self, request: Request, lacking: int) -> Holding | None:
        if not (hit := len(request.prompt) + len(request.generated) - 1 - lacking):
            return None
        # The fetch's job must find this very hit: a window may be cached at no earlier point.
        tokens = [*request.prompt, *request.generated][: hit + self._engine.least_computed]
        return Holding(self._address, tokens, request.salt)
