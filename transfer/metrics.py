"""What a sink counts of its handoffs."""

from prometheus_client import CollectorRegistry, Counter, Histogram


class TransferMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.bytes = Counter(
            "baton_transfer_bytes",
            "Bytes of pages read from sources.",
            ["plane", "transport"],
            registry=registry,
        )
        self.handoffs = Counter(
            "baton_handoffs", "Attempts, by outcome: committed, or why not.", ["outcome"], registry=registry
        )
        self.seconds = Histogram(
            "baton_handoff_seconds",
            "From opening a lease to its commit, the source's computing included.",
            ["transport"],
            buckets=[0.005 * 2**i for i in range(16)],
            registry=registry,
        )
