"""Which source a decode worker tries next when a handoff fails."""

from collections.abc import Sequence

from transfer.protocol.messages import Cause

ATTEMPTS = 3
"""Handoffs for one request, after which the worker computes the prompt itself or, if it cannot, gives up."""

_PASSING = {Cause.LAPSED, Cause.READ_FAILED, Cause.DAMAGED}


def next_source(sources: Sequence[str], failures: Sequence[tuple[str, Cause]]) -> str | None:
    """The same source once more if its fault may pass, since it has the prompt cached; else the next one."""
    if len(failures) >= ATTEMPTS:
        return None
    if len(failures) == 1 and failures[0][1] in _PASSING:
        return failures[0][0]
    tried = {source for source, _ in failures}
    return next((source for source in sources if source not in tried), None)
