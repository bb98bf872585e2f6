"""What a soak counted, whether that is enough for what it claims, and its summary."""

from collections import Counter
from dataclasses import dataclass, field

OVERLAPPING = 0.4
"""The least share of the faults that strike while a worker is still out of order from another."""
ERRORS = 0.02
"""The largest share of the requests that may end in a clear error."""

EVIDENCE = {
    "flipped": "handoffs that failed their digests",
    "lapsed": "handoffs whose lease had lapsed",
    "endless": "restarts for a quarantine that never ended",
    "engine crashed": "restarts for a failed engine",
    "flipped at rest": "damaged pages found in a cache",
    "SIGSTOP": "requests resumed",
}
"""For a kind of fault, the count which shows that the serving code met it."""
PROBE_CHECKS = "own", "handoff", "peers"


@dataclass
class Result:
    """Those of several runs add up."""

    outcomes: Counter = field(default_factory=Counter)
    errors: Counter = field(default_factory=Counter)
    struck: Counter = field(default_factory=Counter)
    """By kind."""
    overlaps: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)
    probes: Counter = field(default_factory=Counter)
    """The comparisons that found no difference, by check."""
    lengths: list = field(default_factory=list)
    """Of each distinct answer, in tokens."""
    rows: list = field(default_factory=list)
    """For the summary: the figures that do not add up."""
    amiss: list = field(default_factory=list)

    def __add__(self, other):
        return Result(**{name: ours + getattr(other, name) for name, ours in vars(self).items()})

    def overlapping(self, workers=1):
        """The faults that struck while at least so many workers were out of order."""
        return sum(count for disabled, count in self.overlaps.items() if disabled >= workers)

    def shortfalls(self, requests):
        """Where a long run is short of what it claims."""
        if self.outcomes["right"] < requests:
            yield f"only {self.outcomes['right']} answers were right, of the {requests} asked for"
        if self.outcomes["error"] > ERRORS * self.outcomes.total():
            yield f"{self.outcomes['error']} of {self.outcomes.total()} requests ended in an error"
        if self.overlapping() < OVERLAPPING * self.struck.total():
            yield f"only {self.overlapping()} of {self.struck.total()} faults overlapped another"
        if not self.overlapping(2):
            yield "no fault struck while two workers were out of order"

    def problems(self):
        """What went amiss, in a run of any length."""
        yield from self.amiss
        for kind, evidence in EVIDENCE.items():
            if self.struck[kind] and not self.counts[evidence]:
                yield f"{self.struck[kind]} faults were {kind!r}, yet there were no {evidence}"
        for check in PROBE_CHECKS:
            if not self.probes[check]:
                yield f"no probe passed the {check!r} check"

    def summary(self):
        """A table in Markdown."""
        outcomes, counts = self.outcomes, self.counts
        rows = [
            ("Requests", f"{outcomes.total():,}: {_listed(outcomes)}"),
            ("Tokens in an answer", f"{min(self.lengths)} to {max(self.lengths)}"),
            ("Wrong answers", outcomes["wrong"] + outcomes["wrong tokens"]),
            ("Hung requests", outcomes["hung"]),
            ("Lost pages", counts["lost pages"]),
            ("Clear errors", _listed(self.errors)),
            ("Faults", f"{self.struck.total()}: {_listed(self.struck)}"),
            ("Faults while a worker was out of order", self.overlapping()),
            ("Faults while two or more were", self.overlapping(2)),
            *((evidence.capitalize(), f"{counts[evidence]:,}") for evidence in EVIDENCE.values()),
            ("Healthy workers that the router gave up for a time", counts["false alarms"]),
            ("Probes that agreed, by check", _listed(self.probes)),
            ("Probes that differed", counts["differing probes"]),
            ("Workers that probes took out", counts["wrong workers"]),
            *self.rows,
        ]
        return "\n".join(["| Measure | Result |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows)])


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "0"
