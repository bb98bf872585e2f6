"""What the log and the trace say of a request's time on its decode worker: ids and counts, never tokens."""

import logging
import time
from typing import Final, Literal

from transfer.rpc import tracing
from workers.api.request import Finish, Request

log = logging.getLogger(__name__)

CANCELLED: Final = "cancelled"
Outcome = Finish | Literal["cancelled"]


class RequestLog:
    def __init__(self, request: Request) -> None:
        self._length = len(request.prompt) + len(request.generated)
        self._began = time.monotonic()
        self._span = tracing.begin("decode", request.traceparent, request_id=request.id, tokens=self._length)
        self.origin = tracing.Origin(request.id, self._span.traceparent, request.tenant)

    def end(self, outcome: Outcome) -> None:
        seconds = time.monotonic() - self._began
        log.info(
            "%s decode from %d tokens: %s in %.3f s", self.origin.request_id, self._length, outcome, seconds
        )
        self._span.end(outcome, failed=outcome in (Finish.ERROR, Finish.INVALID, Finish.DISCARD))
