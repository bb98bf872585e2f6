"""What a worker says of its cache tiers. protos/worker.proto documents the fields."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

TIERS = ("host", "disk")


@dataclass(frozen=True)
class TierStatus:
    name: str
    used_bytes: int = 0
    limit_bytes: int = 0
    asked_tokens: int = 0
    loaded_tokens: int = 0
    load_seconds: float = 0.0
    faults: int = 0

    @property
    def hit_rate(self) -> float | None:
        return self.loaded_tokens / self.asked_tokens if self.asked_tokens else None


def tiers_as_json(tiers: Iterable[TierStatus]) -> dict[str, Any]:
    """To add to a worker's row. A worker without tiers has no such key."""
    rows = [asdict(tier) | {"hit_rate": tier.hit_rate} for tier in tiers]
    return {"tiers": rows} if rows else {}
