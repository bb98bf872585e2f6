"""The settings of a worker's cache tiers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TierSettings:
    host_bytes: int = 0
    """For this worker alone."""
    disk_dir: str | None = None
    disk_bytes: int = 0
    """For all workers that share the folder."""

    @property
    def enabled(self) -> bool:
        return bool(self.host_bytes or self.disk_bytes)
