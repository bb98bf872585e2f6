"""What each router and worker has counted. All leave their reports on Ray's head, for any router to read.

A report outlives its replica, so totals stay when a pool shrinks, and a new router knows what came before it.
"""

import asyncio
import logging
import math
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

import orjson

log = logging.getLogger(__name__)

T = TypeVar("T")

POST_SECONDS = 1.0
READ_SECONDS = 3.0
WINDOW_SECONDS = 600
"""How far the history goes back, and so how long the report of a replica that has gone is kept."""
SILENT_SECONDS = 10.0
"""A listed replica with no new report for so long has hung."""
GONE_SECONDS = 3.0
"""One that is not listed has ended by then. Until then, it may be about to join."""
_RETIRE_SECONDS = 60.0
_RETIRED = "retired"


class Store(Protocol):
    """Each call blocks."""

    def get(self, key: str) -> str | None: ...

    def put(self, key: str, value: str) -> None: ...

    def delete(self, key: str) -> None: ...

    def keys(self, prefix: str = "") -> Iterable[str]: ...


@dataclass(frozen=True)
class Report:
    id: str
    role: str
    replica: str = ""
    """As Ray's dashboard names it."""
    host: str = field(default_factory=socket.gethostname)
    started_at: float = field(default_factory=time.time)
    written_at: float = field(default_factory=time.time)
    totals: Mapping[str, int] = field(default_factory=dict)
    """Since its start, under the names of `counts.py`."""
    gauges: Mapping[str, int] = field(default_factory=dict)
    steps: Sequence[tuple[int, Mapping[str, int]]] = ()
    """A router's history: when each step began, and what was counted in it."""
    leaving: bool = False
    problem: str = ""
    """Why a worker is unhealthy."""


@dataclass(frozen=True)
class Retired:
    """The sum of the reports that have been deleted."""

    totals: Mapping[str, int] = field(default_factory=dict)
    started_at: float | None = None
    ids: Sequence[str] = ()
    """Those that were added last, and may still be in the store."""

    def adding(self, reports: Sequence[Report]) -> "Retired":
        starts = [self.started_at or math.inf, *(report.started_at for report in reports)]
        totals = add(self.totals, *(report.totals for report in reports))
        return Retired(dict(totals), min(starts), [report.id for report in reports])


@dataclass(frozen=True)
class Reading:
    reports: Mapping[str, Report] = field(default_factory=dict)
    retired: Retired = Retired()
    ages: Mapping[str, float] = field(default_factory=dict)
    """The seconds since each report was written."""
    error: str = ""
    """Why the others' reports are those of an earlier reading."""

    def totals(self) -> Counter[str]:
        return add(self.retired.totals, *(report.totals for report in self.reports.values()))

    def gauges(self) -> Counter[str]:
        """Only those that are still true."""
        return add(*(each.gauges for id, each in self.reports.items() if self.ages[id] < SILENT_SECONDS))

    def started_at(self) -> float:
        starts = (report.started_at for report in self.reports.values())
        return min([self.retired.started_at or time.time(), *starts])

    def silent(self, listed: Collection[str]) -> list[Report]:
        ids = () if self.error else self.reports.keys() & listed
        return [self.reports[id] for id in sorted(ids) if self.ages[id] >= SILENT_SECONDS]

    def lost(self, listed: Collection[str]) -> list[Report]:
        """Those that ended within the window, and not because they were scaled away. The latest first."""
        ids = () if self.error else self.reports.keys() - listed
        gone = (self.reports[id] for id in ids if GONE_SECONDS <= self.ages[id] < WINDOW_SECONDS)
        return sorted(
            (each for each in gone if each.problem or not each.leaving), key=lambda r: -r.written_at
        )


def add(*counts: Mapping[str, int]) -> Counter[str]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return total


class Reporter:
    """One replica's end of the store."""

    def __init__(self, store: Store, measure: Callable[[], Report]) -> None:
        """`measure` gives the replica's report as of now."""
        self._store = store
        self._measure = measure
        # Posts stay in order, and a head that hangs holds no thread that a request needs.
        self._thread = ThreadPoolExecutor(1, "reports")
        self._leaving = False
        self._problem = ""
        self._stored: tuple[dict[str, Report], Retired] = {}, Retired()
        self._read_at = -math.inf
        self._written_after: dict[str, float] = {}
        """By this host's monotonic clock, which holds even if the writer's clock is behind."""

    async def run(self) -> None:
        while True:
            await self.post()
            await asyncio.sleep(POST_SECONDS)

    async def post(self) -> None:
        try:
            report = self._own()
            await self._call(lambda: self._store.put(report.id, orjson.dumps(report).decode()))
        except Exception as error:
            log.warning("Cannot leave this replica's figures on Ray's head: %r", error)

    async def announce_leaving(self) -> None:
        self._leaving = True
        await self.post()

    async def read(self) -> Reading:
        """Never raises, and waits `READ_SECONDS` at most."""
        error = ""
        try:
            await asyncio.wait_for(self._call(self._read_store), READ_SECONDS)
        except TimeoutError:
            error = f"Ray's head has not answered in {READ_SECONDS:g} s"
        except Exception as cause:
            error = f"Ray's head gave an error ({cause})"
        (others, retired), own = self._stored, self._own()
        reports = others | {own.id: own}
        return Reading(reports, retired, {id: self._age(each) for id, each in reports.items()}, error)

    async def keep_retiring(self, listed: Callable[[], Collection[str]], leads: Callable[[], bool]) -> None:
        """Keeps the store small, whenever this router is the one that `leads`."""
        while True:
            await asyncio.sleep(_RETIRE_SECONDS)
            try:
                if leads():
                    await self.retire(listed())
            except Exception as error:
                log.warning("Cannot sum up the figures of replicas that have gone: %r", error)

    async def retire(self, listed: Collection[str]) -> None:
        def sum_up() -> None:
            self._read_store()
            reports, retired = self._stored
            for id in retired.ids:  # Their deletion may have been cut short.
                self._store.delete(id)
            if old := [r for id, r in reports.items() if id not in listed and self._age(r) > WINDOW_SECONDS]:
                self._store.put(_RETIRED, orjson.dumps(retired.adding(old)).decode())
                for report in old:
                    self._store.delete(report.id)

        await self._call(sum_up)

    def _own(self) -> Report:
        report = self._measure()
        if not self._leaving:  # The stop itself may look like a problem.
            self._problem = report.problem
        return replace(report, written_at=time.time(), leaving=self._leaving, problem=self._problem)

    def _age(self, report: Report) -> float:
        at_most = time.monotonic() - self._written_after.get(report.id, -math.inf)
        return min(time.time() - report.written_at, at_most)

    def _read_store(self) -> None:
        began, before = time.monotonic(), self._stored[0]
        texts = {key: self._store.get(key) for key in set(self._store.keys()) - {_RETIRED}}
        # Read last, so that a report which is retired meanwhile counts exactly once.
        retired = Retired(**orjson.loads(self._store.get(_RETIRED) or "{}"))
        reports = {id: _parse(text) for id, text in texts.items() if text and id not in retired.ids}
        self._written_after = {
            id: self._read_at if report != before[id] else self._written_after.get(id, -math.inf)
            for id, report in reports.items()
            if id in before
        }
        self._stored, self._read_at = (reports, retired), began

    def _call(self, blocking: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, blocking)


def _parse(text: str) -> Report:
    """In a rolling upgrade, a later release's report may have more fields."""
    fields = orjson.loads(text)
    return Report(**{name: fields[name] for name in fields.keys() & Report.__dataclass_fields__.keys()})
