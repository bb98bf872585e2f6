"""What a sink counts of its handoffs."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from transfer.protocol.messages import Cause

COMMITTED = "committed"
QUARANTINE = "quarantine"
_GUARDS: Mapping[str, str] = {Cause.MISMATCH: "handshake", Cause.LAPSED: "commit", Cause.DAMAGED: "digest"}


class TransferMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.bytes = Counter(
            "baton_transfer_bytes",
            "Bytes of pages read from sources.",
            ["plane", "transport"],
            registry=registry,
        )
        self.read_seconds = Counter(
            "baton_transfer_seconds",
            "Time during which pages were being read from a source. Reads that overlap share it.",
            ["plane", "transport"],
            registry=registry,
        )
        self.seconds = Histogram(
            "baton_handoff_seconds",
            "From opening a lease to its commit, the source's computing included.",
            ["transport"],
            buckets=[0.005 * 2**i for i in range(16)],
            registry=registry,
        )
        self.fallbacks = Counter(
            "baton_tcp_fallbacks",
            "Handoffs over gRPC, where the transport is auto and found no way for NIXL.",
            registry=registry,
        )
        self.trips = Counter("baton_guard_trips", "Times that a guard acted.", ["guard"], registry=registry)
        self._handoffs = Counter(
            "baton_handoffs", "Attempts, by outcome: committed, or why not.", ["outcome"], registry=registry
        )
        # An alert sees the first event only if its series was there before, at zero.
        for guard in (*_GUARDS.values(), QUARANTINE):
            self.trips.labels(guard)
        for outcome in (COMMITTED, *Cause):
            self._handoffs.labels(outcome)

    def count_handoff(self, outcome: str) -> None:
        self._handoffs.labels(outcome).inc()
        if guard := _GUARDS.get(outcome):
            self.trips.labels(guard).inc()


class ReadClock:
    """Shares out the time for which any read from one source is under way, so that none counts twice."""

    def __init__(self) -> None:
        self.busy_seconds = 0.0
        """For how long any read has been under way."""
        self._reads = 0
        self._share = 0.0
        """The seconds that a read would have been charged, had it been under way all along."""
        self._at = 0.0

    def begin(self, now: float) -> float:
        """Returns the `share_before` to pass to `end`."""
        return self._advance(now, 1)

    def end(self, now: float, share_before: float) -> float:
        """The read's share, in seconds."""
        return self._advance(now, -1) - share_before

    def _advance(self, now: float, change: int) -> float:
        if self._reads:
            self.busy_seconds += now - self._at
            self._share += (now - self._at) / self._reads
        self._at = now
        self._reads += change
        return self._share


def labelled(families: Iterable[Metric], labels: dict[str, str]) -> Iterator[Metric]:
    """The families with `labels` on every sample, so that several processes can share a page."""
    for family in families:
        kept = (sample for sample in family.samples if not sample.name.endswith("_created"))
        family.samples = [sample._replace(labels=sample.labels | labels) for sample in kept]
        yield family
