"""Which workers of a pool have which prefixes in host memory or on disk, and what loading those costs."""

from collections.abc import Collection, Mapping

from orchestrator.routing.cache_index import CacheIndex
from orchestrator.routing.short_hashes import ShortHashes
from workers.api.cache_events import CacheEvents
from workers.api.status import WorkerStatus

TierHits = Mapping[str, Mapping[str, int]]
"""For each tier, the length that some workers have there."""

ASSUMED_COST = {"host": 0.02, "disk": 0.1}
"""The time to load a token, as a share of the time to compute it, until a worker has measured its own."""
_ASSUMED_TOKENS = 4096
"""The assumption counts as much as loads of so many tokens."""


class TierIndex:
    """Costs nothing in a pool without tiers."""

    def __init__(self) -> None:
        self._indexes: dict[str, CacheIndex] = {}

    def hear(self, worker: str, events: Mapping[str, CacheEvents]) -> None:
        for tier in events.keys() & ASSUMED_COST.keys():
            self._indexes.setdefault(tier, CacheIndex()).hear(worker, events[tier])

    def forget(self, worker: str) -> None:
        for index in self._indexes.values():
            index.forget(worker)

    def hits(self, hashes: ShortHashes, workers: Collection[str], more: int) -> TierHits:
        """As `CacheIndex.hits`."""
        return {tier: index.hits(hashes, workers, more) for tier, index in self._indexes.items()}


def load_cost(status: WorkerStatus, name: str) -> float:
    """The time that the worker takes to load a token from a tier, as a share of its time to compute one."""
    tier, work = next((each for each in status.tiers if each.name == name), None), status.work
    if not (tier and work.seconds):
        return ASSUMED_COST[name]
    could_have_computed = tier.load_seconds * work.tokens / work.seconds
    assumed = ASSUMED_COST[name] * _ASSUMED_TOKENS
    return min(1.0, (could_have_computed + assumed) / (tier.loaded_tokens + _ASSUMED_TOKENS))


def with_tiers(status: WorkerStatus, hit: int, tier_hits: TierHits) -> tuple[int, int]:
    """A pool's hit as the tiers lengthen it, and the tokens that loading costs. Faster tiers load first."""
    cost = 0.0
    for name in ASSUMED_COST:
        if name in tier_hits and (more := tier_hits[name].get(status.id, 0) - hit) > 0:
            hit, cost = hit + more, cost + more * load_cost(status, name)
    return hit, round(cost)
