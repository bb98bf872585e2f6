"""The deployment at a glance, for the status page, `baton status` and the planner."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from orchestrator.operations.counts import of_kind, worker_report
from orchestrator.operations.dashboard import ROLES
from orchestrator.operations.history import history
from orchestrator.operations.reports import Reading, Report
from orchestrator.operations.verdict import verdict
from orchestrator.routing.readiness import Unready, listing_order, state_and_reason, unready
from workers.api.status import WorkerStatus
from workers.api.tier_status import tiers_as_json

_SHOWN = ("id", "role", "pid", "running", "waiting", "pages", "healthy", "draining", "needs_handoff")
_VANISHED = "its process ended without warning. It was killed or crashed, or its node is gone"


class Total(NamedTuple):
    """A latency, summed over so many tokens since the start."""

    seconds: float
    tokens: float


@dataclass(frozen=True)
class Overview:
    workers: Sequence[WorkerStatus]
    """Those that answered, ready or not."""
    first_token: Total
    token_gap: Total
    handoffs: Counter[str]
    """By outcome."""
    moved_bytes: Counter[str]
    """By transport."""
    unready: Sequence[Unready] = ()
    slow: Mapping[str, str] = field(default_factory=dict)
    """The reason, by worker."""
    queued: Counter[str] = field(default_factory=Counter)
    """The requests that all routers hold, by the pool in which they wait for room."""
    reading: Reading = field(default_factory=Reading)
    routers: Collection[str] = ()
    """Those that the directory lists."""
    router_ready: bool = True

    def waiting(self, role: str) -> int:
        return sum(worker.waiting for worker in self.workers if worker.role == role)

    def running(self, role: str) -> int:
        return sum(worker.running for worker in self.workers if worker.role == role)

    def idle(self, role: str) -> int:
        """Not the slow ones, which routers avoid: their pool may well need another."""
        pool = (each for each in self.workers if each.role == role and each.id not in self.slow)
        return sum(not (worker.running or worker.waiting or unready(worker)) for worker in pool)

    def corrected(self, scaling: Mapping[str, Any]) -> dict[str, Any]:
        """`Scaler.state`, with only workers that answer as ready. Serve counts a hung one for a while yet."""
        if "pools" not in scaling:
            return dict(scaling)
        ready = Counter(worker.role for worker in self.workers if not unready(worker))
        pools = {role: {**p, "ready": min(p["ready"], ready[role])} for role, p in scaling["pools"].items()}
        return {**scaling, "pools": pools}

    def as_json(self, scaling: Mapping[str, Any]) -> dict[str, Any]:
        now, reading = time.time(), self.reading
        listed = {*self.routers, *(each.id for each in self.workers), *(each.id for each in self.unready)}
        seen = {
            **self.corrected(scaling),
            "now": now,
            "started_at": reading.started_at(),
            "workers": list(map(self._worker_row, self.workers)),
            "unready": [worker.as_json() | self._place(worker.id) for worker in self.unready],
            "routers": list(map(self._router_row, sorted(self.routers))),
            "lost": list(map(self._lost_row, reading.lost(listed))),
            "queued": {role: self.queued[role] for role in ROLES},
            "in_flight": reading.gauges()["in_flight"],
            "keys_file_broken": reading.gauges()["keys_file_broken"] > 0,
            "first_token": self.first_token._asdict(),
            "token_gap": self.token_gap._asdict(),
            "handoffs": dict(self.handoffs),
            "moved_bytes": dict(self.moved_bytes),
            "history": history(reading, now),
            **({"history_error": reading.error} if reading.error else {}),
        }
        return {"verdict": verdict(seen, self.router_ready), **seen}

    def _place(self, id: str) -> dict[str, str]:
        report = self.reading.reports.get(id)
        return {"host": report.host if report else "", "replica": report.replica if report else ""}

    def _worker_row(self, worker: WorkerStatus) -> dict[str, Any]:
        # `asdict` would copy the cache events one by one.
        values = asdict(replace(worker, cache=None, tier_events={}))
        shown = {key: values[key] for key in _SHOWN} | self._place(worker.id)
        return shown | state_and_reason(worker, self.slow) | tiers_as_json(worker.tiers)

    def _router_row(self, id: str) -> dict[str, Any]:
        row = {"id": id, "role": "router", "state": "ready", "reason": "", **self._place(id)}
        if self.reading.silent([id]):
            reason = f"it has reported nothing for {self.reading.ages[id]:.0f} s"
            return row | {"state": "unresponsive", "reason": reason}
        return row

    def _lost_row(self, report: Report) -> dict[str, Any]:
        row = {"id": report.id, "role": report.role, "state": "lost", "at": report.written_at}
        return row | {"reason": report.problem or _VANISHED} | self._place(report.id)


def summarise(
    answers: Iterable[WorkerStatus | Unready],
    reading: Reading,
    slow: Mapping[str, str],
    routers: Collection[str],
    router_ready: bool,
) -> Overview:
    answers = sorted(answers, key=listing_order)
    workers = [answer for answer in answers if isinstance(answer, WorkerStatus)]
    reports = dict(reading.reports)
    for worker in workers:  # Its answer and its report: either may be the newer.
        posted = reports.get(worker.id) or Report(worker.id, worker.role)
        totals = Counter(worker_report(posted, worker).totals) | Counter(posted.totals)
        reports[worker.id] = replace(posted, totals=totals)
    totals = replace(reading, reports=reports).totals()

    def total(kind: str) -> Total:
        return Total(totals[f"{kind}_microseconds"] / 1e6, sum(of_kind(kind, totals).values()))

    return Overview(
        workers,
        total("first_token"),
        total("token_gap"),
        Counter(of_kind("handoffs", totals)),
        Counter(of_kind("moved_bytes", totals)),
        [found for found in map(unready, answers) if found],
        slow,
        Counter(of_kind("queued", reading.gauges())),
        reading,
        routers,
        router_ready,
    )
