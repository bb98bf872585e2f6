"""Compares a worker's first answers with those of its peers."""

from collections.abc import Sequence
from typing import NamedTuple

from workers.server.probing.answers import Answer, distance


class Voter(NamedTuple):
    id: str
    role: str
    answers: Sequence[Answer]
    """Its first, to each probe."""


def _distances(one: Voter, other: Voter) -> list[float]:
    return list(map(distance, one.answers, other.answers))


def opponents(me: Voter, peers: Sequence[Voter], tolerance: float) -> list[Voter]:
    """The peers that differ on every probe."""
    return [peer for peer in peers if min(_distances(me, peer)) > tolerance]


def majority_against(me: Voter, peers: Sequence[Voter], tolerance: float) -> list[Voter]:
    """Opponents that are over half of all, and agree on every probe with one of them that has `me`'s role.

    No majority of the same voters can be against that one, so a vote never empties a pool.
    """
    against = opponents(me, peers, tolerance)
    for witness in (peer for peer in against if peer.role == me.role):
        agreeing = [peer for peer in against if max(_distances(witness, peer)) <= tolerance]
        if 2 * len(agreeing) > len(peers) + 1:
            return agreeing
    return []
