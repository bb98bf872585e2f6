"""The tables of transitions list nothing that the machines cannot do."""

from tests.proof.exhaustive.search import explore
from tests.proof.exhaustive.sides import Fault
from tests.proof.exhaustive.world import Shape, World
from transfer.protocol.states import LEASE, PULL, LeaseState
from transfer.protocol.transitions import Transitions


def test_the_search_takes_every_transition(monkeypatch):
    taken, take = set(), Transitions.take

    def record(self, before, after):
        taken.add((before, after))
        return take(self, before, after)

    monkeypatch.setattr(Transitions, "take", record)
    for shape in Shape(sink_room=2), Shape(prompts={"A": "wxyz.", "B": "wxyz."}):
        explore(World(shape, faults={Fault.CANCEL}, sweep=True), 1)
    # That one needs a plane of grouped tokens, which the small world lacks. test_states.py takes it.
    assert {*LEASE.table, *PULL.table} - taken == {(LeaseState.COMPUTING, LeaseState.CONFIRMED)}
