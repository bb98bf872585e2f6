"""The check of a change of state against its table, for handoffs, requests and sequences."""

from collections.abc import Mapping, Set
from enum import Enum
from typing import Generic, TypeVar

State = TypeVar("State", bound=Enum)


class IllegalTransition(RuntimeError):
    """A bug in this process. Nothing that a peer or a client sends causes one."""


def check_transition(following: Mapping[State, Set[State]], before: State, after: State, name: str) -> None:
    """`following` has the states that each state may lead to. `name` says whose state it is."""
    if after not in following[before]:
        raise IllegalTransition(f"{name!r} cannot go from {before.name.lower()} to {after.name.lower()}")


class Transitions(Generic[State]):
    """A table that also names each transition's event."""

    def __init__(self, first: State, table: Mapping[tuple[State, State], str]) -> None:
        """`table` has every allowed pair of states, with the event that leads from one to the other."""
        self.first, self.table = first, table
        self._following = {state: {to for at, to in table if at is state} for state in type(first)}

    def take(self, before: State, after: State) -> State:
        """Returns `after`, if the table allows it."""
        check_transition(self._following, before, after, type(before).__name__)
        return after
