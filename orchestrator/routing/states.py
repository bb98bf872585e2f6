"""The states of a request in its router, and the only changes between them."""

from enum import StrEnum


class State(StrEnum):
    HASHING = "hashing"
    """Its prompt is being hashed, to look it up in the workers' caches."""
    QUEUED = "queued"
    """It waits until its workers have room for it."""
    STARTING = "starting"
    """A worker has it, and has sent no output yet."""
    ISOLATED = "isolated"
    """Like `STARTING`, for the last attempt of a request that may be crashing its workers."""
    RUNNING = "running"
    MOVING = "moving"
    """Its worker is leaving, and has been asked to stop it."""
    PAUSED = "paused"
    """Its reader is too far behind, so no worker has it."""
    FINISHED = "finished"
    """Its last output is ready for the reader. It counts toward the router's limit until it is closed."""
    CLOSED = "closed"


TRANSITIONS: dict[State, set[State]] = {
    State.HASHING: {State.QUEUED, State.CLOSED},
    State.QUEUED: {State.STARTING, State.ISOLATED, State.FINISHED, State.CLOSED},
    State.STARTING: {State.RUNNING, State.QUEUED, State.CLOSED},
    State.ISOLATED: {State.RUNNING, State.QUEUED, State.CLOSED},
    State.RUNNING: {State.MOVING, State.PAUSED, State.QUEUED, State.FINISHED, State.CLOSED},
    State.MOVING: {State.PAUSED, State.QUEUED, State.FINISHED, State.CLOSED},
    State.PAUSED: {State.QUEUED, State.CLOSED},
    State.FINISHED: {State.CLOSED},
    State.CLOSED: set(),
}

BEFORE_OUTPUT = frozenset({State.STARTING, State.ISOLATED})
ON_WORKER = BEFORE_OUTPUT | {State.RUNNING, State.MOVING}
ENDED = frozenset({State.FINISHED, State.CLOSED})
