"""The HTTP side's metrics, in the default registry. No label takes its value from a request's text."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_STEPS = (100, 110, 120, 130, 145, 160, 180, 200, 225, 250, 275, 300, 330, 360, 400, 450, 500, 550, 600, 650)
FINE_SECONDS = tuple(step * 10**power / 1e6 for power in range(7) for step in (*_STEPS, 700, 750, 800, 900))
"""For the status page's percentiles: 0.1 ms to 900 s, at most an eighth apart, and with all of `_SECONDS`."""


class TokenMetrics(Collector):
    """The two that every token changes. Only the event loop does, so they can spare the library's locks."""

    def __init__(self) -> None:
        self.first_tokens = [0] * (len(FINE_SECONDS) + 1)
        self.gaps = [0] * (len(FINE_SECONDS) + 1)
        self._gap_seconds = 0.0

    def count_first(self, seconds: float) -> None:
        self.first_tokens[bisect_left(FINE_SECONDS, seconds)] += 1

    def count_later(self, gap: float) -> None:
        self.gaps[bisect_left(FINE_SECONDS, gap)] += 1
        self._gap_seconds += gap

    def collect(self) -> Iterator[Metric]:
        fine = list(accumulate(self.gaps))
        counts = [*(fine[FINE_SECONDS.index(bound)] for bound in _SECONDS), fine[-1]]
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        yield HistogramMetricFamily(
            "baton_time_between_tokens_seconds",
            "From one token of a choice to the next.",
            list(zip(bounds, counts, strict=True)),
            self._gap_seconds,
        )
        yield CounterMetricFamily(
            "baton_output_tokens_total", "Generated tokens.", sum(self.first_tokens) + counts[-1]
        )


TOKENS = TokenMetrics()
REGISTRY.register(TOKENS)
REQUESTS = Counter(
    "baton_requests_total",
    "Requests that have ended. A stream that fails counts under its error's status, and a hang-up as 499.",
    ["api", "status"],
)
DENIED = Counter("baton_denied_requests_total", "Calls refused for their key or their origin.", ["reason"])
KEY_REQUESTS = Counter("baton_key_requests_total", "Requests that have ended, by API key.", ["key", "status"])
KEY_TOKENS = Counter("baton_key_tokens_total", "The tokens of ended requests, by API key.", ["key", "kind"])
KEY_LIMITED = Counter(
    "baton_key_limited_total", "Requests refused at a limit of their key.", ["key", "limit"]
)
KEY_IN_FLIGHT = Gauge("baton_key_requests_in_flight", "Requests that count toward max_requests.", ["key"])
KEYS_FILE_BROKEN = Gauge(
    "baton_keys_file_broken", "1 while the keys file cannot be used, so older keys hold."
)
IN_FLIGHT = Gauge("baton_requests_in_flight", "Requests that have arrived and not ended.")
REQUEST_SECONDS = Histogram(
    "baton_request_seconds", "From a request's arrival to its end.", ["api"], buckets=(*_SECONDS, 600, 1800)
)
FIRST_TOKEN = Histogram(
    "baton_time_to_first_token_seconds",
    "From a request's arrival to each choice's first token.",
    buckets=_SECONDS,
)
PROMPT_TOKENS = Counter("baton_input_tokens_total", "Prompt tokens, for each choice that got a token.")
CACHED_TOKENS = Counter("baton_cached_prompt_tokens_total", "Prompt tokens that no worker computed anew.")
OVERRULED_TOKENS = Counter(
    "baton_grammar_overruled_tokens_total", "Tokens at which the grammar forbade the model's first choice."
)
PARSED_TURNS = Counter("baton_parsed_turns_total", "Chat answers, by how they ended.", ["outcome"])
MALFORMED_TURNS = Counter("baton_malformed_turns_total", "Answers that had no safe reading.", ["kind"])
STRIPPED_REASONING = Counter(
    "baton_stripped_reasoning_turns_total", "Tool turns that arrived in a history without their reasoning."
)
