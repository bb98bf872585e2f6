"""A request's life on a decode worker: handoff, retries, decoding, a move, cancellation."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from transfer.handoff.handoffs import Handoffs
from transfer.handoff.peer import HandoffFailed
from transfer.pages.reservations import CachedPrefix, Committed, Reservation
from transfer.protocol.messages import Cause
from transfer.protocol.transitions import check_transition
from transfer.rpc.tasks import Tasks
from workers.api.admission import Stage
from workers.api.engine import Engine
from workers.api.request import Finish, Output, Request
from workers.server.cold_prefixes import ColdPrefixes
from workers.server.request_log import CANCELLED, Outcome, RequestLog
from workers.server.retry import next_source
from workers.server.tiering import Tiering

log = logging.getLogger(__name__)

Reply = Callable[[Output], None]


class State(Enum):
    PULLING = auto()
    """Its pages are on their way from a source, and the engine does not have it yet."""
    DECODING = auto()
    MOVED = auto()
    """It goes on elsewhere. It is ours until it is cancelled, so that we stay to hand its pages over."""
    ENDED = auto()


TRANSITIONS: dict[State, set[State]] = {
    State.PULLING: {State.DECODING, State.ENDED},
    State.DECODING: {State.MOVED, State.ENDED},
    State.MOVED: {State.ENDED},
    State.ENDED: set(),
}


class _NoHandoff(Exception):
    """No source has given the pages that this worker cannot compute."""


@dataclass(slots=True)
class _Record:
    request: Request
    reply: Reply
    log: RequestLog
    state: State = State.PULLING
    answered: bool = False
    """Whether it has had an output."""
    pull: asyncio.Task[None] = field(init=False)


class RequestHandler:
    """The worker owns a request from its start, so one cancel frees its pages here and on its source."""

    def __init__(
        self,
        engine: Engine,
        handoffs: Handoffs,
        min_handoff_tokens: int,
        address: str = "",
        tiering: Tiering | None = None,
    ) -> None:
        """`address` is where sources can fetch the pages that this worker holds."""
        self._address = address
        self._engine = engine
        self._handoffs = handoffs
        self._tiering = tiering
        self._min_handoff_tokens = min_handoff_tokens
        self._records: dict[str, _Record] = {}
        self._cold_prefixes = ColdPrefixes()
        self._tasks = Tasks()

    def __len__(self) -> int:
        return len(self._records)

    @property
    def pulling(self) -> int:
        """How many requests the engine does not have yet."""
        return sum(record.state is State.PULLING for record in self._records.values())

    def start(self, request: Request, sources: Sequence[str], reply: Reply) -> None:
        if request.id in self._records:
            reply(Output(request.id, None, Finish.ERROR, error="the request's id is in use"))
        else:
            record = self._records[request.id] = _Record(request, reply, RequestLog(request))
            record.pull = self._tasks.spawn(self._admit(record, sources))

    def move(self, id: str) -> None:
        """Stop a request that is decoding, for another worker to go on with."""
        record = self._records.get(id)
        if record and record.state is State.DECODING:
            self._engine.set_aside(id)

    def cancel(self, id: str) -> None:
        if record := self._records.get(id):
            self._abort(record, CANCELLED)

    def set_min_handoff_tokens(self, tokens: int) -> None:
        self._min_handoff_tokens = tokens

    def cancel_all(self, reply: Reply) -> None:
        """Cancel the requests that answer through `reply`."""
        for id in [id for id, record in self._records.items() if record.reply == reply]:
            self.cancel(id)

    def fail_all(self, error: str) -> None:
        for record in list(self._records.values()):
            self._fail(record, error)

    def deliver(self, outputs: list[Output]) -> None:
        records = self._records
        for output in outputs:
            if record := records.get(output.request_id):
                if not record.answered:
                    record.answered = True
                    record.log.add_admission(output)
                    self._cold_prefixes.end(output.request_id, succeeded=output.token is not None)
                record.reply(output)
                if output.finish:
                    record.log.end(output.finish)
                    self._advance(record, State.MOVED if output.finish is Finish.MOVED else State.ENDED)

    def _advance(self, record: _Record, state: State) -> None:
        check_transition(TRANSITIONS, record.state, state, record.request.id)
        record.state = state
        if state is State.ENDED:
            del self._records[record.request.id]
            self._cold_prefixes.end(record.request.id, succeeded=False)

    def _fail(self, record: _Record, error: str) -> None:
        output = Output(record.request.id, None, Finish.ERROR, error=error)
        if not record.answered:
            record.log.add_admission(output)
        record.reply(output)
        self._abort(record, Finish.ERROR)

    def _abort(self, record: _Record, outcome: Outcome) -> None:
        was = record.state
        self._advance(record, State.ENDED)
        if was is not State.MOVED:
            record.log.end(outcome)
        if was is State.PULLING:
            record.pull.cancel()
        else:
            self._engine.cancel(record.request.id)

    async def _admit(self, record: _Record, sources: Sequence[str]) -> None:
        request = record.request
        try:
            if self._engine.needs_handoff:
                committed = await self._pull_whole(record, sources)
            else:
                followed = await self._wait_for_prefix(record)
                committed = await self._get_pages(record, sources, followed)
            record.log.stopwatch.enter(Stage.QUEUE)
            self._engine.add(request, committed)
        except _NoHandoff as error:
            self._fail(record, str(error))
        except Exception as error:
            log.exception("request %r could not start", request.id)
            self._fail(record, f"the worker could not start the request: {error}")
        else:
            self._advance(record, State.DECODING)

    async def _wait_for_prefix(self, record: _Record) -> bool:
        """Returns whether another request has brought a part of its prompt."""
        request, followed = record.request, False
        if request.scores_prompt or request.generated:
            return False
        while True:
            hit = _hit(request, self._engine.uncached(request))
            # Once only: a sliding window may be cached at no point that the two share.
            if followed or not (leader := self._cold_prefixes.leader_for(request, hit)):
                self._cold_prefixes.lead(request, hit)
                return followed
            await leader.done.wait()
            record.log.stopwatch.enter(Stage.QUEUE, {Stage.PREFILL: math.inf})
            followed = leader.succeeded

    async def _get_pages(self, record: _Record, sources: Sequence[str], followed: bool) -> Committed | None:
        """None means that the engine computes the prompt."""
        if not self._tiering:
            return await self._pull(record, sources, followed)
        record.log.stopwatch.enter(Stage.LOAD)
        hit = await self._tiering.find(record.request)
        committed = await self._pull(record, sources, followed, hit.length)
        record.log.stopwatch.enter(Stage.LOAD)
        return committed or await self._tiering.load(record.request, hit)

    async def _pull(
        self, record: _Record, sources: Sequence[str], followed: bool, stored: int = 0
    ) -> Committed | None:
        """This worker's tiers have `stored` tokens. They are loaded only if the source fetches them."""
        request = record.request
        if request.scores_prompt:
            return None
        failures: list[tuple[str, Cause]] = []
        while (source := next_source(sources, failures)) is not None:
            kept = request.moved and source == sources[0]
            lacking = self._engine.uncached(request)
            new = min(lacking, _hit(request, 0) - stored)
            if new < (1 if kept else self._threshold(request, new, followed)):
                break
            try:
                cached = None if kept else self._cached_prefix(request, new)
                return await self._pull_from(record, source, lacking, cached)
            except HandoffFailed as failure:
                failures.append((source, failure.cause))
        return None

    async def _pull_whole(self, record: _Record, sources: Sequence[str]) -> Committed | None:
        """For an engine that needs a handoff. None for a request that it will refuse."""
        if not (tokens := self._engine.uncached(record.request)):
            return None
        failures: list[tuple[str, Cause]] = []
        causes: list[str] = []
        last = "no prefill worker was named"
        while (source := next_source(sources, failures)) is not None:
            try:
                return await self._pull_from(record, source, tokens)
            except HandoffFailed as failure:
                failures.append((source, failure.cause))
                # Only this cause says nothing by itself. The others' details may name addresses.
                causes.append(str(failure) if failure.cause is Cause.FAILED else failure.cause)
                last = f"its handoffs ended as {', '.join(causes)}"
        raise _NoHandoff(f"it cannot compute a prompt, and {last}")

    async def _pull_from(
        self, record: _Record, source: str, lacking: int, cached: CachedPrefix | None = None
    ) -> Committed:
        """One attempt. Until it has its share of the source and its pages here, it counts as queued."""
        request, request_log = record.request, record.log

        async def reserve() -> Reservation:
            reservation = await self._engine.reserve(request)
            request_log.stopwatch.enter(Stage.HANDOFF)
            return reservation

        request_log.stopwatch.enter(Stage.QUEUE)
        try:
            committed = await self._handoffs.pull(
                source, lacking, reserve, request.priority, request_log.origin, cached
            )
        except HandoffFailed as failure:
            request_log.note_failed_handoff(source, failure)
            raise
        request_log.note_handoff(source, committed.compute_seconds)
        return committed

    def _threshold(self, request: Request, lacking: int, followed: bool) -> int:
        """A hit falls back to a resume point. What that loses is not worth moving whole windows for."""
        layout = self._engine.layout
        may_compute = followed or (self._min_handoff_tokens > 1 and layout.slides)
        if may_compute and (layout.resumable or not layout.slides) and _hit(request, lacking):
            return self._min_handoff_tokens + layout.resume_tokens - 1
        return self._min_handoff_tokens

    def _cached_prefix(self, request: Request, lacking: int) -> CachedPrefix | None:
        if not (hit := _hit(request, lacking)):
            return None
        # The fetch's job must find this very hit: a window may be cached at no earlier point.
        tokens = [*request.prompt, *request.generated][: hit + self._engine.least_computed]
        return CachedPrefix(self._address, tokens, request.salt)


def _hit(request: Request, lacking: int) -> int:
    return len(request.prompt) + len(request.generated) - 1 - lacking
