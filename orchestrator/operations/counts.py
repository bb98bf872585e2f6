"""What reports count. A name is a kind, which may be followed by a space and a value, as in `status 200`."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.operations.reports import Report
from orchestrator.operations.samples import Samples
from workers.api.status import WorkerStatus

_OF_WORKERS = {
    "handoffs": ("outcome", "baton_handoffs_total"),
    "moved_bytes": ("transport", "baton_transfer_bytes_total"),
}


def of_kind(kind: str, counts: Mapping[str, int]) -> dict[str, int]:
    """By value, in order."""
    prefix = f"{kind} "
    return {name.removeprefix(prefix): counts[name] for name in sorted(counts) if name.startswith(prefix)}


def worker_report(blank: Report, status: WorkerStatus) -> Report:
    """`status` must have its metrics."""
    # Parsing all of them, once a second, would take time from the engine's steps.
    names = tuple(name for _, name in _OF_WORKERS.values())
    samples = Samples("\n".join(line for line in status.metrics.split("\n") if line.startswith(names)))
    totals = {
        f"{kind} {value}": int(count)
        for kind, (label, name) in _OF_WORKERS.items()
        for value, count in samples.totals_by(label, name).items()
        if count
    }
    return replace(blank, totals=totals, problem=status.health_problem)
