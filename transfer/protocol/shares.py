"""Caps what the handoffs with one peer may hold of a worker's pools."""

from collections.abc import Hashable, Mapping

from transfer.pages.reservations import Pins


class Shares:
    """A handoff's *weight* is the largest part of any one pool that it needs."""

    def __init__(self, pools: Mapping[str, Pins], limit: float) -> None:
        self._pools = pools
        self._limit = limit
        self._held: dict[str, dict[Hashable, float]] = {}

    def weight(self, pages: Mapping[str, int]) -> float:
        # Planes may share a pool, as vLLM's do.
        parts: dict[int, float] = {}
        for plane, count in pages.items():
            pool = self._pools[plane]
            parts[id(pool)] = parts.get(id(pool), 0.0) + count / pool.size
        return max(parts.values(), default=0.0)

    def take(self, peer: str, holder: Hashable, weight: float) -> bool:
        """Add to what a peer holds, if that fits its share. A peer's first handoff always fits."""
        held = self._held.setdefault(peer, {})
        if held and sum(held.values()) + weight > self._limit:
            return False
        held[holder] = weight
        return True

    def give_back(self, peer: str, holder: Hashable) -> None:
        held = self._held[peer]
        del held[holder]
        if not held:
            del self._held[peer]
