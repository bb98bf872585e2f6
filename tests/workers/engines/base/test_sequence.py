"""The table of a sequence's states."""

from graphlib import TopologicalSorter

import pytest

from workers.engines.base.sequence import TRANSITIONS, Sequence, State


def test_every_state_is_reached_and_every_path_ends():
    assert {State.NEW}.union(*TRANSITIONS.values()) == TRANSITIONS.keys() == set(State)
    assert [state for state, following in TRANSITIONS.items() if not following] == [State.ENDED]
    TopologicalSorter(TRANSITIONS).prepare()


def test_quarantined_pages_never_run():
    sequence = Sequence("a", state=State.QUARANTINED)
    with pytest.raises(RuntimeError, match="'a' cannot go from quarantined to prefilling"):
        sequence.move_to(State.PREFILLING)
