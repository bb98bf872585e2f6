"""The choice of workers for a request."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from workers.status import WorkerStatus

MAX_SOURCES = 3


@dataclass(frozen=True, slots=True)
class Candidate:
    status: WorkerStatus
    load: int
    """Sequences running or waiting there."""
    late: bool = False
    """It did not answer its last probe in time."""


@dataclass(frozen=True, slots=True)
class Route:
    decode: str
    sources: tuple[str, ...]
    """Prefill workers, best first. With none, the decode worker computes the prompt."""


def takes_requests(status: WorkerStatus) -> bool:
    return status.healthy and not status.draining


def route(candidates: Sequence[Candidate], length: int, avoid: Collection[str] = ()) -> Route | None:
    """The ids of the least loaded workers that can hold `length` tokens and exchange pages.

    Workers in `avoid` are the last resort. Ties always fall the same way, so that a quiet deployment keeps
    hitting one prefix cache.
    """
    fit = [each for each in candidates if takes_requests(each.status) and each.status.max_length >= length]
    fit.sort(key=lambda each: (each.status.id in avoid, each.late, each.load, each.status.id))
    ranked = [each.status for each in fit]
    decode = next((status for status in ranked if status.role == "decode"), None)
    if decode is None:
        return None
    sources = [s.id for s in ranked if s.role == "prefill" and s.fingerprint == decode.fingerprint]
    return Route(decode.id, tuple(sources[:MAX_SOURCES]))
