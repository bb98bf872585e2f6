"""Every interleaving of the real machines in small worlds. `pytest -s` prints how many states each has."""

import pytest

from tests.proof.exhaustive.search import explore
from tests.proof.exhaustive.sides import Fault
from tests.proof.exhaustive.world import PROTOCOL_FAULTS, Shape, World
from tests.proof.guards import Machines, without

SHAPES = {
    "tight": Shape(),
    "roomy-source": Shape(source_room=2),
    "roomy": Shape(2, 2),
    "chunks": Shape(prompts={"A": "xya.", "B": "xyb."}),
}
full = pytest.mark.full


def check(name, world, faults):
    explored = explore(world, faults)
    print(f"\n{name}, up to {faults} faults: {explored.states:,} states, {explored.steps:,} steps")


@pytest.mark.parametrize(
    ("shape", "faults"),
    [
        ("tight", 1),
        ("roomy-source", 1),
        ("roomy", 0),
        ("chunks", 0),
        pytest.param("tight", 2, marks=full),
        pytest.param("chunks", 1, marks=full),
    ],
)
def test_guards_1_to_6_suffice_without_digests(shape, faults):
    check(shape, World(SHAPES[shape], without(), sweep=True), faults)


@pytest.mark.parametrize("shape", ["tight", pytest.param("roomy-source", marks=full)])
def test_digests_stop_damaged_bytes(shape):
    world = World(SHAPES[shape], Machines(), PROTOCOL_FAULTS | {Fault.DAMAGE}, sweep=True)
    check(f"{shape} with damage", world, 1)


def test_what_concerns_an_ended_lease_is_harmless_whenever_it_arrives():
    """The other worlds drop it at once."""
    check("tight, unswept", World(Shape(), without()), 1)
