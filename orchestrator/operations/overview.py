"""The deployment at a glance, for the status page, `baton status` and the planner."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from orchestrator.operations.dashboard import ROLES
from orchestrator.operations.samples import Samples
from orchestrator.routing.readiness import Unready, listing_order, state_and_reason, unready
from workers.api.status import WorkerStatus
from workers.api.tier_status import tiers_as_json

_SHOWN = ("id", "role", "pid", "running", "waiting", "pages", "healthy", "draining")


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
        def row(worker: WorkerStatus) -> dict[str, Any]:
            # `asdict` would copy the cache events one by one.
            values = asdict(replace(worker, cache=None, tier_events={}))
            shown = {key: values[key] for key in _SHOWN}
            return shown | state_and_reason(worker, self.slow) | tiers_as_json(worker.tiers)

        return {
            **self.corrected(scaling),
            "workers": list(map(row, self.workers)),
            "unready": [worker.as_json() for worker in self.unready],
            "queued": {role: self.queued[role] for role in ROLES},
            "first_token": self.first_token._asdict(),
            "token_gap": self.token_gap._asdict(),
            "handoffs": dict(+self.handoffs),
            "moved_bytes": dict(+self.moved_bytes),
        }


def summarise(
    answers: Iterable[WorkerStatus | Unready], metrics: Iterable[str], slow: Mapping[str, str]
) -> Overview:
    """`metrics` are the routers' and the workers' Prometheus texts."""
    answers, samples = sorted(answers, key=listing_order), Samples(*metrics)

    def total(histogram: str) -> Total:
        return Total(samples.total(f"{histogram}_sum"), samples.total(f"{histogram}_count"))

    def by(label: str, name: str) -> Counter[str]:
        return Counter({value: int(count) for value, count in samples.totals_by(label, name).items()})

    return Overview(
        [answer for answer in answers if isinstance(answer, WorkerStatus)],
        total("baton_time_to_first_token_seconds"),
        total("baton_time_between_tokens_seconds"),
        by("outcome", "baton_handoffs_total"),
        by("transport", "baton_transfer_bytes_total"),
        [found for found in map(unready, answers) if found],
        slow,
        by("role", "baton_requests_queued"),
    )
