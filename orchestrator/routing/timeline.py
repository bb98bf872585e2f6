"""Where one request's time went, across its attempts. It changes with the request's state, not its tokens."""

import math
import time
from collections.abc import Mapping

from orchestrator.routing.states import BEFORE_OUTPUT, State
from workers.api.admission import Admission, Stage, Stopwatch

_MAX_FAILURES = 8
_MAX_REASON = 160


class Timeline:
    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.workers: dict[str, None] = {}
        """Those that it was sent to or got pages from, in order."""
        self.retries = 0
        """The attempts that a worker failed."""
        self.failures: list[str] = []
        """What went wrong on the way, as far as the first few."""
        self._stopwatch = Stopwatch(Stage.QUEUE)
        self._detour: Stage | None = None
        """What all time counts for until the next token, once it has lost or left a worker."""
        self._decode = ""
        self._sources: Mapping[str, str] = {}

    @property
    def seconds(self) -> Mapping[str, float]:
        """By stage, up to its last change of state."""
        return self._stopwatch.seconds

    def advance(self, state: State) -> None:
        if state in (State.RUNNING, State.MOVING):
            self._detour, stage = None, Stage.DECODE
        elif state is State.PAUSED:
            self._detour = stage = Stage.UNREAD
        elif state in BEFORE_OUTPUT:
            stage = self._detour or Stage.WORKER
        elif state is State.QUEUED:
            if self._stopwatch.stage is Stage.DECODE:
                self._detour = self._detour or Stage.MOVE
            stage = self._detour or Stage.QUEUE
        else:
            stage = Stage.UNREAD
        self._stopwatch.enter(stage)

    def note_attempt(self, decode: str, sources: Mapping[str, str]) -> None:
        """`sources` has each one's id by its address."""
        self._decode, self._sources = decode, sources
        self.workers[decode] = None

    def note_admission(self, admission: Admission | None) -> None:
        """An older worker gives none, so its time stays `WORKER`."""
        if admission is None:
            return
        for address, cause in admission.failed_handoffs:
            self._note_failure(f"the handoff from {self._sources.get(address, address)} failed: {cause}")
        if admission.source:
            del self.workers[self._decode]
            self.workers |= dict.fromkeys(
                [self._sources.get(admission.source, admission.source), self._decode]
            )
        if not self._detour:
            # The rest is the way to the worker and back.
            queued = {stage: each for stage, each in admission.seconds.items() if stage != Stage.QUEUE}
            self._stopwatch.enter(Stage.WORKER, queued | {Stage.QUEUE: math.inf})

    def note_retry(self, reason: str, silent_seconds: float = 0.0) -> None:
        """`silent_seconds` is for how long its worker had not answered."""
        self.retries += 1
        self._note_failure(reason)
        self._detour = Stage.RETRY
        # An attempt that gave no token was all wasted.
        wasted = math.inf if self._stopwatch.stage is Stage.WORKER else silent_seconds
        self._stopwatch.enter(Stage.RETRY, {Stage.RETRY: wasted})

    def _note_failure(self, reason: str) -> None:
        if len(self.failures) < _MAX_FAILURES:
            self.failures.append(reason[:_MAX_REASON])
