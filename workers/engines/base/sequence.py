"""An engine's record of one request or prefill job, and the states that it passes through."""

import asyncio
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from transfer.pages.reservations import PrefillJob, Reservation
from transfer.protocol.transitions import check_transition
from transfer.rpc.tracing import PROBE_TENANT
from workers.api.request import Request


class State(Enum):
    """Whether a sequence has its pages at the moment, or waits for them, is its scheduler's to know."""

    NEW = auto()
    RESERVING = auto()
    """It waits for the pages that a handoff will fill."""
    RESERVED = auto()
    QUARANTINED = auto()
    """Its handoff has failed, and reads may still write to its pages."""
    COMPILING = auto()
    """Its grammar is not ready, so it cannot sample."""
    PREFILLING = auto()
    """It has sampled nothing on this worker. A job stays in this state."""
    DECODING = auto()
    SET_ASIDE = auto()
    """It has stopped, and keeps its pages for the worker that goes on with it."""
    ENDED = auto()


TRANSITIONS: Mapping[State, Set[State]] = {
    State.NEW: {State.RESERVING, State.COMPILING, State.PREFILLING},
    State.RESERVING: {State.RESERVED, State.ENDED},
    State.RESERVED: {State.QUARANTINED, State.COMPILING, State.PREFILLING, State.ENDED},
    State.QUARANTINED: {State.ENDED},
    State.COMPILING: {State.PREFILLING, State.SET_ASIDE, State.ENDED},
    State.PREFILLING: {State.DECODING, State.SET_ASIDE, State.ENDED},
    State.DECODING: {State.SET_ASIDE, State.ENDED},
    State.SET_ASIDE: {State.ENDED},
    State.ENDED: set(),
}


@dataclass(eq=False)
class Sequence:
    """Has a `request` or a `job`. Each engine adds what its scheduler needs."""

    id: str
    request: Request | None = field(default=None, kw_only=True)
    job: PrefillJob | None = field(default=None, kw_only=True)
    state: State = field(default=State.NEW, kw_only=True)
    reservation: Reservation | None = field(default=None, init=False)
    load_length: int = field(default=0, init=False)
    """Where its reservation ends, if that is for a tier's pages. Such a one waits for no other worker."""
    cached_tokens: int | None = field(default=None, init=False)
    """Tokens that no worker computed for it. Known once it is first admitted, and 0 once reported."""
    admitted_at: float | None = field(default=None, init=False)
    """When its scheduler first gave it pages and a place, on the monotonic clock, if the scheduler tells."""
    answered: bool = field(default=False, init=False)
    """Whether it has had a token from this engine."""
    granted: asyncio.Event | None = field(default=None, init=False)
    """What `Engine.reserve` waits on."""

    @property
    def is_probe(self) -> bool:
        owner = self.request or self.job
        return owner is not None and owner.tenant == PROBE_TENANT

    def move_to(self, state: State) -> None:
        check_transition(TRANSITIONS, self.state, state, self.id)
        self.state = state

    def grant(self, reservation: Reservation) -> None:
        """A scheduler has taken the pages that it waited for."""
        self.move_to(State.RESERVED)
        self.reservation = reservation
        if self.granted:
            self.granted.set()
