"""Finds the workers that are much slower than their peers, whatever their load. No I/O and no clock.

A step's time grows with each of the counts in `Work`. So if none of a worker's counts is more than n times a
peer's, load explains at most n times the peer's seconds, and the rest is the worker's own slowness.
"""

import logging
import statistics
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice

from workers.api.status import WorkerStatus
from workers.api.work import Work

log = logging.getLogger(__name__)

SLOW_FACTOR = 4
SLOW_REPORTS, SLOW_SECONDS = 3, 2.0
"""A worker must be slow in so many reports in a row, and for so much work: one stall does not count."""
MAX_BACKOFF = 8
"""A worker that is found slow again is avoided twice as long, up to this multiple of the first time."""
_WINDOW_REPORTS = 10
_PEERS = 8
_PEER_SECONDS = 60.0
"""What a peer did longer ago says little: all may have slowed down since."""


def slowdown(work: Work, peer: Work) -> float:
    """At least how many times as long as the peer a worker takes for the same work."""
    load = max(ours / theirs for ours, theirs in zip(work.counts, peer.counts, strict=True))
    return work.seconds / (load * peer.seconds)


@dataclass
class _History:
    total: Work
    reports: deque[Work] = field(default_factory=lambda: deque(maxlen=_WINDOW_REPORTS))
    window: Work = field(default_factory=Work)
    """The sum of `reports`."""
    worked_at: float = 0.0
    slow_reports: int = 0
    slow_seconds: float = 0.0
    avoided_until: float = float("-inf")
    backoff: int = 1


class SpeedMonitor:
    """An avoided worker does nothing to be judged by, so after a while it gets its share again."""

    def __init__(self, avoid_seconds: float) -> None:
        self.slow: dict[str, str] = {}
        """The workers to avoid, each with the reason."""
        self._avoid_seconds = avoid_seconds
        self._histories: dict[str, _History] = {}
        self._peers: defaultdict[tuple[str, str], OrderedDict[str, _History]] = defaultdict(OrderedDict)
        """By role and fingerprint: those that have worked, the latest last."""

    def observe(self, status: WorkerStatus, now: float) -> None:
        history = self._histories.setdefault(status.id, _History(status.work))
        work, history.total = status.work - history.total, status.work
        if work.seconds > 0 and all(work.counts):
            peers = self._peers[status.role, status.fingerprint]
            peers.pop(status.id, None)
            recent = [
                p for p in islice(reversed(peers.values()), _PEERS) if now - p.worked_at < _PEER_SECONDS
            ]
            if recent:
                factor = statistics.median_high(slowdown(work, peer.window) for peer in recent)
                self._judge(status.id, work, factor, now)
            history.reports.append(work)
            history.window, history.worked_at = sum(history.reports, Work()), now
            peers[status.id] = history
        if now >= history.avoided_until and status.id in self.slow:
            del self.slow[status.id]
            history.slow_reports, history.slow_seconds = 0, 0.0
            log.info(
                "Worker %s gets its share of requests again, to show whether it is still slow", status.id
            )

    def forget(self, worker: str) -> None:
        self.slow.pop(worker, None)
        self._histories.pop(worker, None)
        for peers in self._peers.values():
            peers.pop(worker, None)

    def _judge(self, worker: str, work: Work, factor: float, now: float) -> None:
        history = self._histories[worker]
        if factor < SLOW_FACTOR:
            history.slow_reports, history.slow_seconds = 0, 0.0
            return
        history.slow_reports += 1
        history.slow_seconds += work.seconds
        if history.slow_reports < SLOW_REPORTS or history.slow_seconds < SLOW_SECONDS:
            return
        reason = f"it takes at least {factor:.0f} times as long as its peers for the same work"
        if worker not in self.slow:
            again = now - history.avoided_until < MAX_BACKOFF * self._avoid_seconds
            history.backoff = min(2 * history.backoff, MAX_BACKOFF) if again else 1
            log.warning(
                "Worker %s is slow: %s. For %g s it gets only the requests that no other can take. "
                "Check its machine for throttling and for other processes.",
                worker,
                reason,
                history.backoff * self._avoid_seconds,
            )
        self.slow[worker] = reason
        history.avoided_until = now + history.backoff * self._avoid_seconds
