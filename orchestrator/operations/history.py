"""The last minutes of all routers: the figures of each step, and those of the whole window.

Steps begin at multiples of their length on the wall clock, so every router's line up. Figures are rounded
here, so that the page and `baton status` show the same digits.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from orchestrator.api.metrics import FINE_SECONDS
from orchestrator.operations.counts import of_kind
from orchestrator.operations.reports import WINDOW_SECONDS, Reading, add

STEP_SECONDS = 10
LATELY_SECONDS = 60
_PERCENTILES = (50, 90, 99)
_PEAKS = ("peak_queued", "peak_in_flight")


def step_at(moment: float) -> int:
    return int(moment // STEP_SECONDS) * STEP_SECONDS


def first_step(now: float, seconds: int = WINDOW_SECONDS) -> int:
    return step_at(now) - seconds


def history(reading: Reading, now: float) -> dict[str, Any]:
    """`steps` go from the window's start, or the server's if that is later, to the one under way."""
    present = step_at(now)
    counted: dict[int, Counter[str]] = defaultdict(Counter)
    for report in reading.reports.values():
        for at, counts in report.steps:
            counted[min(at, present)].update(counts)  # Its clock may be ahead.
    start = min(max(first_step(now), step_at(reading.started_at())), present)
    times = range(start, present + 1, STEP_SECONDS)

    def since(first: int) -> dict[str, Any]:
        steps = [counted[at] for at in times if at >= first]
        return _figures({**add(*steps), **{name: max(step[name] for step in steps) for name in _PEAKS}})

    def rate(at: int) -> float | None:
        return _rounded(counted[at]["output_tokens"] / STEP_SECONDS, 3) if at < present else None

    return {
        "window_seconds": WINDOW_SECONDS,
        "step_seconds": STEP_SECONDS,
        "window": since(start),
        "last_minute": since(first_step(now, LATELY_SECONDS)),
        "steps": [{"at": at, "tokens_a_second": rate(at), **_figures(counted[at])} for at in times],
    }


def _figures(counts: Mapping[str, int]) -> dict[str, Any]:
    statuses = of_kind("status", counts)
    prompt, cached = counts.get("prompt_tokens", 0), counts.get("cached_tokens", 0)
    outcomes = Counter({"failed": 0, "refused": 0, "invalid": 0, "hung_up": 0, "answered": 0})
    for status, count in statuses.items():
        outcomes[_outcome(int(status))] += count
    return {
        "requests": outcomes.total(),
        **outcomes,
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "output_tokens": counts.get("output_tokens", 0),
        "cache_hit_rate": round(cached / prompt, 2) if prompt else None,
        "first_token": _percentiles(of_kind("first_token", counts)),
        "token_gap": _percentiles(of_kind("token_gap", counts)),
        **{name: counts.get(name, 0) for name in _PEAKS},
    }


def _outcome(status: int) -> str:
    if status >= 500:
        return "failed"
    return {429: "refused", 499: "hung_up"}.get(status, "invalid" if status >= 400 else "answered")


def _percentiles(buckets: Mapping[str, int]) -> dict[str, float] | None:
    """Each is the middle of the bucket that holds the value of its rank."""
    if not buckets:
        return None
    indices = sorted(map(int, buckets))
    ranks = list(accumulate(buckets[str(index)] for index in indices))
    bounds = (0.0, *FINE_SECONDS, FINE_SECONDS[-1])

    def value(percentile: int) -> float:
        index = next(
            i for i, rank in zip(indices, ranks, strict=True) if 100 * rank >= percentile * ranks[-1]
        )
        return _rounded((bounds[index] + bounds[index + 1]) / 2, 2)

    return {f"p{percentile}": value(percentile) for percentile in _PERCENTILES}


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
