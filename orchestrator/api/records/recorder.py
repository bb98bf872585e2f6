"""Follows one request from its arrival, and reports it at its end. It does nothing for each token."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.api import metrics
from orchestrator.api.completion.completion import Completion
from orchestrator.api.errors import ApiError
from orchestrator.api.records import gen_ai
from orchestrator.api.records.record import ALWAYS_SHOWN, RequestRecord, slowest_stage
from orchestrator.config.api import ApiSettings
from orchestrator.routing.timeline import Timeline
from transfer.rpc import tracing
from workers.api.admission import Stage

logger = logging.getLogger(__name__)

_ID_HEADERS = "x-request-id", "x-client-request-id", "x-correlation-id"
_MAX_CALLER_ID = 128
_MAX_ERROR = 300
_LEAST_SHOWN_SECONDS = 0.01


class Recorder:
    def __init__(
        self, request_id: str, api: str, tenant: str, headers: Mapping[str, str], settings: ApiSettings
    ) -> None:
        self.id = request_id
        self.arrived_at = time.monotonic()
        self.span = tracing.begin(api, headers.get("traceparent", ""), request_id=request_id, tenant=tenant)
        self._api, self._tenant, self._settings = api, tenant, settings
        self._caller_id = next(filter(None, map(headers.get, _ID_HEADERS)), "")[:_MAX_CALLER_ID]
        self._error = ""
        self._answer: dict[str, Any] = {"stages": {}}
        """Fields of the record. It keeps no more of the request, whose memory is counted elsewhere."""
        if self._caller_id:
            self.span.set(caller_id=self._caller_id)
        metrics.IN_FLIGHT.inc()

    def note_answer(self, completion: Completion, timelines: Sequence[Timeline]) -> None:
        """Once its streams are closed. The times are those of the choice that took longest."""
        usage, settings = completion.usage(), self._settings
        index = max(range(len(timelines)), key=lambda each: sum(timelines[each].seconds.values()))
        spent = {Stage.PREPARE: timelines[index].began_at - self.arrived_at, **timelines[index].seconds}
        choice = completion.choices[index]
        first_token = choice.first_token_seconds
        self._answer = {
            "slow": slowest_stage(
                spent,
                len(choice.tokens),
                settings.target_first_token_seconds,
                settings.target_token_gap_seconds,
            ),
            "first_token_seconds": None if first_token is None else round(first_token, 3),
            "stages": {
                stage.value: seconds
                for stage in Stage
                if (seconds := round(spent.get(stage, 0.0), 3)) >= _LEAST_SHOWN_SECONDS
                or stage in ALWAYS_SHOWN
            },
            "prompt_tokens": usage.prompt,
            "cached_tokens": usage.cached,
            "output_tokens": usage.output,
            "workers": list(dict.fromkeys(worker for each in timelines for worker in each.workers)),
            "retries": max(each.retries for each in timelines),
            "failures": max((each.failures for each in timelines), key=len),
        }
        if self.span.traceparent:
            self.span.set(tokens=usage.prompt, cached_tokens=usage.cached, output_tokens=usage.output)
            self.span.set_standard(gen_ai.attributes(completion, usage, first_token))

    def note_error(self, error: ApiError) -> None:
        """The message of a refusal may quote the request, so only its code is kept."""
        self._error = error.message[:_MAX_ERROR] if error.retryable else error.code or "invalid_request"

    def end(self, status: int) -> RequestRecord:
        seconds = time.monotonic() - self.arrived_at
        metrics.IN_FLIGHT.dec()
        metrics.REQUESTS.labels(self._api, status).inc()
        metrics.REQUEST_SECONDS.labels(self._api).observe(seconds)
        if self._error:
            self.span.set_standard({"error.type": str(status)})
        self.span.end(str(status), failed=status >= 500)
        record = RequestRecord(
            id=self.id,
            caller_id=self._caller_id,
            key=self._tenant,
            api=self._api,
            status=status,
            ended_at=time.time(),
            seconds=round(seconds, 3),
            error=self._error,
            **self._answer,
        )
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", record.line())
        return record
