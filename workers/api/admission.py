"""Where a request's time goes, and what a decode worker tells its router of that."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto


class Stage(StrEnum):
    """docs/operate/monitoring.md#find-out-why-a-request-was-slow describes each."""

    PREPARE = auto()
    QUEUE = auto()
    LOAD = auto()
    PREFILL = auto()
    HANDOFF = auto()
    FAILED_HANDOFF = auto()
    WORKER = auto()
    DECODE = auto()
    RETRY = auto()
    MOVE = auto()
    UNREAD = auto()


class Stopwatch:
    """Every moment from its start counts for exactly one stage."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """Up to the last call of `enter`."""
        self._since = time.monotonic()

    def enter(self, stage: Stage, parts: Mapping[str, float] | None = None) -> None:
        """`parts` are what others have measured of the time that ends now. They count for their stages."""
        now = time.monotonic()
        left, self._since = now - self._since, now
        for name, seconds in (parts or {}).items():
            part = min(seconds, left)
            self.seconds[name] += part
            left -= part
        self.seconds[self.stage] += left
        self.stage = stage


@dataclass(frozen=True, slots=True)
class Admission:
    """What happened on a decode worker before a request's first output."""

    seconds: Mapping[str, float]
    """By stage."""
    source: str = ""
    """The address that its pages came from, if they came by a handoff."""
    failed_handoffs: Sequence[tuple[str, str]] = ()
    """Each one's address and cause."""
