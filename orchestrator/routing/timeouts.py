"""How long a router waits, in seconds, and how often it tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    poll_period: float = 1.0
    """Between the times that it asks a worker for its status."""
    poll_timeout: float = 3.0
    missed_polls: int = 3
    """A worker that misses this many in a row is hung. Counted, not timed, as the router may stall too."""
    replacement: float = 60.0
    """For a decode worker to appear, when a running request has lost its own."""
    warm_up: float = 30.0
    """For the rest of the pools, once a new router has found a decode worker."""
    slow_worker: float = 15.0
    """Before a worker that was found slow for the first time gets its share of requests again."""
    retries: int = 3
    """How often one request is resumed after its decode worker has failed."""
