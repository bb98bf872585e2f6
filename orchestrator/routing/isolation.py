"""Keeps a request that crashes workers from taking down a pool, or the requests that ran beside it.

A worker's death does not tell which request caused it, if any did. So at first all of them resume at once.
One that fails again before its next token is *isolated*: it gets a last attempt, on a worker that is starting
no other such request.
"""

from collections.abc import Collection

from orchestrator.routing.policy import MAX_SOURCES

ISOLATE_AFTER = 2
"""Failures in a row, with no token between them."""


def max_sources(failures_in_a_row: int) -> int:
    """A prompt may crash each source that it is offered to."""
    return 0 if failures_in_a_row >= ISOLATE_AFTER else 1 if failures_in_a_row else MAX_SOURCES


def isolation_workers(decoders: Collection[str], pool_size: int, taken: Collection[str]) -> set[str]:
    """Those that may start an isolated request: one each, and never the last that is left of a pool."""
    if len(decoders) == 1 < pool_size:
        return set()
    return {worker for worker in decoders if worker not in taken}
