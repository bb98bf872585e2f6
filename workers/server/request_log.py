"""What the log, the trace and the router hear of a request's time on its decode worker. Never its tokens."""

import logging
import math
import time
from typing import Final, Literal

from transfer.handoff.peer import HandoffFailed
from transfer.rpc import tracing
from workers.api.admission import Admission, Stage, Stopwatch
from workers.api.request import Finish, Output, Request

log = logging.getLogger(__name__)

CANCELLED: Final = "cancelled"
Outcome = Finish | Literal["cancelled"]


class RequestLog:
    def __init__(self, request: Request) -> None:
        self._length = len(request.prompt) + len(request.generated)
        self._began = time.monotonic()
        self._span = tracing.begin("decode", request.traceparent, request_id=request.id, tokens=self._length)
        self.origin = tracing.Origin(request.id, self._span.traceparent, request.tenant)
        self.stopwatch = Stopwatch(Stage.QUEUE)
        self._source = ""
        self._failed_handoffs: list[tuple[str, str]] = []

    def note_handoff(self, source: str, compute_seconds: float) -> None:
        self._source = source
        self.stopwatch.enter(Stage.QUEUE, {Stage.PREFILL: compute_seconds})

    def note_failed_handoff(self, source: str, failure: HandoffFailed) -> None:
        log.warning(
            "request %r: the handoff from %s failed: %r", self.origin.request_id, source, str(failure)
        )
        self._failed_handoffs.append((source, failure.cause))
        self.stopwatch.enter(Stage.QUEUE, {Stage.FAILED_HANDOFF: math.inf})

    def add_admission(self, first: Output) -> None:
        """After a handoff, the engine only had to find the request a place."""
        if self._source or first.token is None:
            self.stopwatch.enter(Stage.DECODE)
        elif first.admission:
            self.stopwatch.enter(Stage.DECODE, first.admission.seconds)
        else:
            self.stopwatch.enter(Stage.DECODE, {Stage.PREFILL: math.inf})
        first.admission = Admission(self.stopwatch.seconds, self._source, self._failed_handoffs)

    def end(self, outcome: Outcome) -> None:
        seconds = time.monotonic() - self._began
        log.info(
            "%s decode from %d tokens: %s in %.3f s", self.origin.request_id, self._length, outcome, seconds
        )
        self._span.end(outcome, failed=outcome in (Finish.ERROR, Finish.INVALID, Finish.DISCARD))
