"""The figures of a run. Times are in seconds, and only whole answers count."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.tools.client.answer import Answer, Json

LATENCIES = {
    "first_token": "first token",
    "later_first_token": "first token, later turns",
    "gap": "gap between tokens",
    "per_token": "time per token",
    "request": "whole request",
}
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


@dataclass(frozen=True)
class Limits:
    """A request is good if it keeps to both."""

    first_token: float
    per_token: float


def quantile(ordered: Sequence[float], share: float) -> float:
    below, part = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + part * (high - low)


def latencies(sessions: list[list[Answer]]) -> dict[str, list[float]]:
    """Each kind's samples, in order of size."""
    whole = [answer for session in sessions for answer in session if not answer.error]
    samples = {
        "first_token": [_first_token(answer) for answer in whole],
        "later_first_token": [
            _first_token(each) for session in sessions for each in session[1:] if not each.error
        ],
        "gap": [after - before for answer in whole for before, after in itertools.pairwise(answer.arrivals)],
        "per_token": [_per_token(answer) for answer in whole if answer.tokens > 1],
        "request": [answer.ended - answer.began for answer in whole],
    }
    return {name: sorted(values) for name, values in samples.items() if values}


def figures(sessions: list[list[Answer]], limits: Limits) -> Json:
    answers = [answer for session in sessions for answer in session]
    whole = [answer for answer in answers if not answer.error]
    good = [a for a in whole if _first_token(a) <= limits.first_token and _per_token(a) <= limits.per_token]
    seconds = max(answer.ended for answer in answers) - min(answer.began for answer in answers)
    output = sum(answer.tokens for answer in whole)
    return {
        "requests": len(answers),
        "failed": len(answers) - len(whole),
        "errors": dict(Counter(answer.error for answer in answers if answer.error).most_common()),
        "turned_away": sum(answer.turned_away for answer in answers),
        "seconds": seconds,
        "input_tokens": _total([answer.prompt_tokens for answer in whole]),
        "cached_tokens": _total([answer.cached_tokens for answer in whole]),
        "output_tokens": output,
        "requests_per_second": len(whole) / seconds,
        "output_tokens_per_second": output / seconds,
        "goodput": {
            "share": len(good) / len(answers),
            "requests_per_second": len(good) / seconds,
            "output_tokens_per_second": sum(answer.tokens for answer in good) / seconds,
        },
        "latency": {
            name: {
                "mean": statistics.fmean(values),
                **{key: quantile(values, at) for key, at in _PERCENTILES.items()},
            }
            for name, values in latencies(sessions).items()
        },
    }


def lines(found: Json, limits: Limits, asked_tokens: int) -> list[str]:
    whole, good = found["requests"] - found["failed"], found["goodput"]
    text = [f"{whole} of {found['requests']} requests answered in {found['seconds']:.2f} s"]
    if found["input_tokens"]:
        cached = found["cached_tokens"]
        share = "" if cached is None else f" ({cached / found['input_tokens']:.0%} cached)"
        tokens_in, tokens_out = found["input_tokens"] / whole, found["output_tokens"] / whole
        text.append(f"A request had {tokens_in:.0f} tokens in{share}, {tokens_out:.0f} out")
    elif whole:
        text.append("Note: the server reports no usage, so each chunk counts as one token.")
    if found["output_tokens"] < whole * asked_tokens * 0.9:
        text.append(f"Note: answers were shorter than the {asked_tokens} tokens asked for.")
    if found["turned_away"]:
        text.append(
            f"Note: requests were turned away {found['turned_away']} times. The waits count as latency."
        )
    text += [
        "",
        f"Throughput  {_rates(found)}",
        f"Goodput     {_rates(good)}: {good['share']:.0%} had a first token in {limits.first_token:g} s"
        f" and {limits.per_token:g} s per token",
        "",
        f"{'ms':26}" + "".join(f"{key:>10}" for key in ("mean", *_PERCENTILES)),
    ]
    for name, row in found["latency"].items():
        text.append(f"{LATENCIES[name]:26}" + "".join(f"{value * 1e3:10.1f}" for value in row.values()))
    return text + [f"Failed {count} times: {error}" for error, count in list(found["errors"].items())[:5]]


def _rates(rates: Json) -> str:
    tokens, requests = rates["output_tokens_per_second"], rates["requests_per_second"]
    return f"{tokens:.1f} output tokens/s, {requests:.2f} requests/s"


def _first_token(answer: Answer) -> float:
    return (answer.arrivals[0] if answer.arrivals else answer.ended) - answer.began


def _per_token(answer: Answer) -> float:
    return (answer.arrivals[-1] - answer.arrivals[0]) / max(answer.tokens - 1, 1) if answer.arrivals else 0.0


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
