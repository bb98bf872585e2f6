"""The proof can fail: without any one guard, the search finds wrong bytes. `pytest -s` prints the traces."""

from typing import NamedTuple

import pytest

from tests.proof import guards
from tests.proof.exhaustive.script import Holding, play
from tests.proof.exhaustive.search import explore
from tests.proof.exhaustive.sides import Fault
from tests.proof.exhaustive.world import Shape, World
from tests.proof.guards import Machines, without
from tests.proof.violation import Invariant, Violation


class Case(NamedTuple):
    machines: Machines
    faults: tuple = ()
    """The faults that the counterexample needs."""
    shape: Shape = Shape()
    sweep: bool = True
    """Whether what concerns an ended lease can be dropped. Not so if its id may come again."""


CROWDED = Shape(sink_room=2, peer_share=2.0)
"""Two leases run on a source that has pages for one."""

CASES = {
    "1-fingerprint": Case(without(agree=guards.agree_to_anything), shape=Shape(source_weights="other ")),
    "1-source-incarnation": Case(without(source=guards.IgnoresTerms), (Fault.NEW_WEIGHTS,)),
    "1-sink-incarnation": Case(without(sink=guards.KeepsItsName), (Fault.RESTART,), sweep=False),
    "2-seal": Case(without(source=guards.OffersAtOnce)),
    "3-fence": Case(without(sink=guards.NoFence)),
    "4-every-plane-wanted": Case(without(sink=guards.ForgetsIndexK)),
    "4-every-plane-read": Case(without(sink=guards.ReadyWithKv)),
    "4-only-a-commit-delivers": Case(without(sink=guards.DecodesAfterAbort), (Fault.ABORT,)),
    "5-commit": Case(without(source=guards.ConfirmsAnything), (Fault.EXPIRY,), Shape(sink_room=2)),
    "5-fresh-lease-ids": Case(without(sink=guards.ReusesLeaseIds), (Fault.CANCEL,), sweep=False),
    "5-generations": Case(
        without(source=guards.IgnoresGenerations, pool=guards.IgnoresPins),
        shape=CROWDED,
    ),
    "6-quarantine": Case(without(sink=guards.NoQuarantine), (Fault.CANCEL,)),
    "7-digests": Case(without(), (Fault.DAMAGE,)),
}


@pytest.mark.parametrize("guard", CASES)
def test_without_a_guard_a_request_gets_wrong_bytes(guard):
    case = CASES[guard]
    with pytest.raises(Violation) as caught:
        explore(
            World(case.shape, case.machines, case.faults, {Invariant.BYTES}, case.sweep), len(case.faults)
        )
    print(f"\nWithout guard {guard}:\n{caught.value}")
    assert caught.value.invariant is Invariant.BYTES
    assert sum(step.startswith("FAULT") for step in caught.value.trace) == len(case.faults)


def test_generations_alone_stop_an_engine_that_ignores_pins():
    schedule = [Holding("takes"), r"read D/1 kv takes kv\(b\)"]
    played = play(World(CROWDED, without(pool=guards.IgnoresPins)), schedule)
    assert not played.impossible
    assert played.has("source gets Commit D/1")
    assert not played.has("Confirm D/1")


def test_a_lease_that_revives_passes_the_check_of_generations():
    """It gets other pages, whose generations are equal. Directed: the search would take too long."""
    schedule = [
        "sink opens D/1 for A",
        "source gets Open D/1, and a copy stays",
        Holding("Open D/1|D/1 kv takes|for B"),
        "source lets D/1 lapse",
        Holding("(Open|Abort) D/1|D/1 kv takes|Commit D/2"),
        r"read D/1 kv takes kv\(b\)",
        Holding("(Abort|Commit) D/1|Commit D/2"),
        "source gets Commit D/1",
        Holding("Abort D/1"),
    ]
    assert not play(World(Shape(2, 2), without()), schedule).impossible
    with pytest.raises(Violation) as caught:
        play(World(Shape(2, 2), without(source=guards.RevivesLeases)), schedule)
    print(f"\nWithout guard 5-no-revival:\n{caught.value}")
    assert caught.value.invariant is Invariant.BYTES


def test_without_the_quarantine_a_page_changes_owner_under_a_read():
    with pytest.raises(Violation) as caught:
        explore(World(Shape(), without(sink=guards.NoQuarantine), {Fault.CANCEL}, sweep=True), 1)
    assert caught.value.invariant is Invariant.OWNER


def test_a_leak_is_found():
    with pytest.raises(Violation) as caught:
        explore(World(Shape(), without(source=guards.KeepsPinsAfterCancel), {Fault.CANCEL}, sweep=True), 1)
    assert caught.value.invariant is Invariant.PAGES


def test_the_proof_needs_its_assumption_that_an_ended_read_writes_no_more():
    with pytest.raises(Violation) as caught:
        explore(World(Shape(), Machines(), {Fault.EARLY_END}, {Invariant.BYTES}, sweep=True), 1)
    assert caught.value.invariant is Invariant.BYTES
