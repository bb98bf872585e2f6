"""The deployment at a glance, for the status page, `baton status` and the planner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from orchestrator.operations.samples import Samples
from workers.api.status import WorkerStatus

_SHOWN = ("id", "role", "pid", "running", "waiting", "pages", "healthy", "draining")


class Total(NamedTuple):
    """A latency, summed over so many tokens since the start."""

    seconds: float
    tokens: float


@dataclass(frozen=True)
class Overview:
    workers: Sequence[WorkerStatus]
    first_token: Total
    token_gap: Total
    handoffs: Counter[str]
    """By outcome."""
    moved_bytes: Counter[str]
    """By transport."""

    def waiting(self, role: str) -> int:
        return sum(worker.waiting for worker in self.workers if worker.role == role)

    def running(self, role: str) -> int:
        return sum(worker.running for worker in self.workers if worker.role == role)

    def as_json(self) -> dict[str, Any]:
        rows = [asdict(worker) for worker in self.workers]
        return {
            "workers": [{key: row[key] for key in _SHOWN} for row in rows],
            "first_token": self.first_token._asdict(),
            "token_gap": self.token_gap._asdict(),
            "handoffs": dict(+self.handoffs),
            "moved_bytes": dict(+self.moved_bytes),
        }


def summarise(workers: Sequence[WorkerStatus], routers: str) -> Overview:
    """`routers` is Prometheus text, as is each worker's `metrics`."""
    samples = Samples(routers, *(worker.metrics for worker in workers))

    def total(histogram: str) -> Total:
        return Total(samples.total(f"{histogram}_sum"), samples.total(f"{histogram}_count"))

    def by(label: str, name: str) -> Counter[str]:
        return Counter({value: int(count) for value, count in samples.totals_by(label, name).items()})

    return Overview(
        sorted(workers, key=lambda worker: (worker.role != "prefill", worker.id)),
        total("baton_time_to_first_token_seconds"),
        total("baton_time_between_tokens_seconds"),
        by("outcome", "baton_handoffs_total"),
        by("transport", "baton_transfer_bytes_total"),
    )
