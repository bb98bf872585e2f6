"""A tier's figures, and the log line for each of its faults."""

import logging
import math
import threading
import time
from collections import Counter, deque
from enum import StrEnum

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60
_DAMAGE_LINES = 10
"""The most within `_QUIET_SECONDS`."""


class Fault(StrEnum):
    DAMAGED = "damaged"
    FULL = "full"
    DELETED = "deleted"
    UNUSABLE = "unusable"
    STALLED = "stalled"


class Counters:
    """Since the worker's start. Any thread may call."""

    def __init__(self, tier: str) -> None:
        self.asked_tokens = 0
        self.loaded_tokens = 0
        self.load_seconds = 0.0
        self.dropped_writes = 0
        self.faults = Counter(dict.fromkeys(Fault, 0))
        self._tier = tier
        self._lock = threading.Lock()
        self._last_seen: dict[Fault, float] = {}
        self._damage_lines = deque([-math.inf] * _DAMAGE_LINES, maxlen=_DAMAGE_LINES)

    def looked_up(self, asked_tokens: int, loaded_tokens: int, seconds: float) -> None:
        """A prompt lacked `asked_tokens` in all faster tiers."""
        with self._lock:
            self.asked_tokens += asked_tokens
            self.loaded_tokens += loaded_tokens
            self.load_seconds += seconds if loaded_tokens else 0

    def dropped(self) -> None:
        with self._lock:
            self.dropped_writes += 1

    def fault(self, kind: Fault, message: str) -> None:
        """Each damaged record has a line, within reason. A fault that lasts has one."""
        with self._lock:
            self.faults[kind] += 1
            now = time.monotonic()
            if kind in (Fault.DAMAGED, Fault.DELETED):
                if is_news := now - self._damage_lines[0] > _QUIET_SECONDS:
                    self._damage_lines.append(now)
            else:
                is_news = now - self._last_seen.get(kind, -math.inf) > _QUIET_SECONDS
                self._last_seen[kind] = now
        if is_news:
            log.warning("the %s cache: %s", self._tier, message)
