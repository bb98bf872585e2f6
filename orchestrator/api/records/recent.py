"""The latest slow and failed requests."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

import orjson

from orchestrator.api.records.record import RequestRecord

KEPT = 50
"""Of each kind, so that a flood of refusals pushes out no slow or failed request."""
KEPT_SECONDS = 3600


class RecentRequests:
    def __init__(self) -> None:
        self.others: Sequence[RequestRecord] = ()
        """Those of the other routers."""
        self.count = 0
        """How many it has ever kept."""
        self._own: defaultdict[str, deque[RequestRecord]] = defaultdict(lambda: deque(maxlen=KEPT))

    def note(self, record: RequestRecord) -> None:
        if record.slow or record.error:
            self._own[_kind(record)].append(record)
            self.count += 1

    def dump(self) -> str:
        return orjson.dumps([record for kept in self._own.values() for record in kept]).decode()

    def of_all_routers(self) -> list[RequestRecord]:
        """Newest first."""
        return _latest([*self.others, *(record for kept in self._own.values() for record in kept)])


def load_recent(dump: str) -> list[RequestRecord]:
    """Those of a `RecentRequests.dump` that are still recent."""
    return _latest(RequestRecord(**each) for each in orjson.loads(dump))


def _latest(records: Iterable[RequestRecord]) -> list[RequestRecord]:
    counts: defaultdict[str, int] = defaultdict(int)
    latest, since = [], time.time() - KEPT_SECONDS
    for record in sorted(records, key=attrgetter("ended_at"), reverse=True):
        counts[kind := _kind(record)] += 1
        if counts[kind] <= KEPT and record.ended_at > since:
            latest.append(record)
    return latest


def _kind(record: RequestRecord) -> str:
    return "failed" if record.status >= 500 else "slow" if record.slow else "refused"
