"""Keeps one poisonous request from taking down a pool, or the requests that ran beside it.

A worker's death does not tell which request caused it, if any did. So at first all of them resume at once.
One that fails again before its next token is a *suspect*: it goes on *trial*, and is given up if that fails.
"""

from collections.abc import Collection

from orchestrator.routing.policy import MAX_SOURCES

SUSPECT = 2
"""The failures in a row, with no token between them, that make a suspect."""


def max_sources(strikes: int) -> int:
    """A prompt may kill each source that it is offered to."""
    return 0 if strikes >= SUSPECT else 1 if strikes else MAX_SOURCES


def courts(decoders: Collection[str], pool_size: int, in_session: Collection[str]) -> set[str]:
    """The decode workers that may try a suspect: one each, and never the last that is left of a pool."""
    if len(decoders) == 1 < pool_size:
        return set()
    return {worker for worker in decoders if worker not in in_session}
