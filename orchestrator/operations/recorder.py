"""Makes a router's report from its metrics, so that the history costs a request nothing."""

import time
from collections import Counter
from dataclasses import replace

from prometheus_client import REGISTRY, CollectorRegistry

from orchestrator.api.metrics import TOKENS, TokenMetrics
from orchestrator.operations.counts import of_kind
from orchestrator.operations.history import first_step, step_at
from orchestrator.operations.reports import Report

# For each sample, the name to count it under, which may take a label's value.
_COUNTERS = {
    "baton_requests_total": "status {status}",
    "baton_input_tokens_total": "prompt_tokens",
    "baton_cached_prompt_tokens_total": "cached_tokens",
    "baton_output_tokens_total": "output_tokens",
    "baton_wrong_workers_total": "wrong_workers",
}
_SUMS = {
    "baton_time_to_first_token_seconds_sum": "first_token_microseconds",
    "baton_time_between_tokens_seconds_sum": "token_gap_microseconds",
}
_GAUGES = {
    "baton_requests_queued": "queued {role}",
    "baton_requests_in_flight": "in_flight",
    "baton_keys_file_broken": "keys_file_broken",
}


class Recorder:
    def __init__(
        self, blank: Report, registry: CollectorRegistry = REGISTRY, tokens: TokenMetrics = TOKENS
    ) -> None:
        self._blank = blank
        self._registry = registry.restricted_registry([*_COUNTERS, *_SUMS, *_GAUGES])
        self._tokens = tokens
        self._totals: Counter[str] = Counter()
        self._steps: dict[int, Counter[str]] = {}

    def measure(self) -> Report:
        """What has been counted since the last call goes to the present step."""
        now, (totals, gauges) = time.time(), self._read()
        queued = sum(of_kind("queued", gauges).values())
        peaks = Counter(peak_in_flight=gauges["in_flight"], peak_queued=queued)
        # A new counter each time, since a thread may be reading the last report.
        self._steps[step_at(now)] = (
            self._steps.get(step_at(now), Counter()) + (totals - self._totals)
        ) | peaks
        self._steps = {at: counts for at, counts in self._steps.items() if counts and at >= first_step(now)}
        self._totals = totals
        return replace(self._blank, totals=totals, gauges=gauges, steps=list(self._steps.items()))

    def _read(self) -> tuple[Counter[str], Counter[str]]:
        totals: Counter[str] = Counter()
        gauges: Counter[str] = Counter()
        for sample in (sample for family in self._registry.collect() for sample in family.samples):
            if name := _SUMS.get(sample.name):
                totals[name] += round(sample.value * 1e6)
            elif name := _GAUGES.get(sample.name):
                gauges[name.format_map(sample.labels)] += int(sample.value)
            else:
                totals[_COUNTERS[sample.name].format_map(sample.labels)] += int(sample.value)
        for kind, buckets in (("first_token", self._tokens.first_tokens), ("token_gap", self._tokens.gaps)):
            totals.update({f"{kind} {index}": count for index, count in enumerate(buckets) if count})
        return totals, gauges
