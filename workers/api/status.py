"""What a worker says about itself."""

from dataclasses import dataclass

from transfer.pages.pool import PageCounts
from workers.api.cache_events import CacheEvents


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    """The worker's incarnation: a restarted worker has a new one."""
    role: str
    pid: int
    fingerprint: str
    """Workers can exchange pages if this is equal."""
    max_length: int
    running: int
    waiting: int
    pages: PageCounts
    healthy: bool
    draining: bool
    """The worker finishes what it has, and should get nothing new."""
    metrics: str = ""
    """Prometheus text, where asked for. Every sample has a `worker` label."""
    cache: CacheEvents | None = None
    """What has changed since this client last asked, if the engine tells."""
