"""The states of a handoff at each end, and the transitions between them. The docs' diagrams show these."""

from enum import StrEnum

from transfer.protocol.transitions import Transitions


class LeaseState(StrEnum):
    """A handoff at its source."""

    WAITING = "waiting"
    """For its sink's share of the pool."""
    COMPUTING = "computing"
    """Pages are pinned, sealed and offered as they fill."""
    COMPUTED = "computed"
    """Every wanted page is pinned. The last offers may still wait for their seals."""
    EMPTY = "empty"
    """The sink found every page in its own cache, so the lease takes no share and computes nothing."""
    CONFIRMED = "confirmed"
    ABORTED = "aborted"


LEASE = Transitions(
    LeaseState.WAITING,
    {
        (LeaseState.WAITING, LeaseState.COMPUTING): "fits the share",
        (LeaseState.WAITING, LeaseState.EMPTY): "no page is wanted",
        (LeaseState.WAITING, LeaseState.ABORTED): "abort",
        (LeaseState.COMPUTING, LeaseState.COMPUTED): "last chunk",
        (LeaseState.COMPUTING, LeaseState.CONFIRMED): "commit, if only early pages were wanted",
        (LeaseState.COMPUTING, LeaseState.ABORTED): "abort",
        (LeaseState.COMPUTED, LeaseState.CONFIRMED): "commit",
        (LeaseState.COMPUTED, LeaseState.ABORTED): "abort",
        (LeaseState.EMPTY, LeaseState.CONFIRMED): "commit",
        (LeaseState.EMPTY, LeaseState.ABORTED): "abort",
    },
)


class PullState(StrEnum):
    """A handoff at its sink."""

    FENCING = "fencing"
    """The device may still be working for the last owner of the reserved pages."""
    READING = "reading"
    COMMITTING = "committing"
    DELIVERED = "delivered"
    QUARANTINED = "quarantined"
    """The pull has failed, but reads may still write to its pages."""
    RELEASED = "released"


PULL = Transitions(
    PullState.FENCING,
    {
        (PullState.FENCING, PullState.READING): "fence passed",
        (PullState.FENCING, PullState.RELEASED): "abort",
        (PullState.READING, PullState.COMMITTING): "every page read and verified",
        (PullState.READING, PullState.QUARANTINED): "abort, with reads in flight",
        (PullState.READING, PullState.RELEASED): "abort, with none",
        (PullState.COMMITTING, PullState.DELIVERED): "confirm",
        (PullState.COMMITTING, PullState.RELEASED): "abort",
        (PullState.QUARANTINED, PullState.RELEASED): "last read ended",
    },
)
