"""Plays one chosen schedule in the small world."""

import re
from typing import NamedTuple

from tests.proof.violation import Violation


class Holding(NamedTuple):
    """Let everything happen that can, except faults and the steps that match this."""

    pattern: str


class Played(NamedTuple):
    trace: list
    impossible: list
    """The steps of the schedule that could not happen when their turn came."""

    def has(self, pattern):
        return any(re.search(pattern, step) for step in self.trace)


def play(world, schedule):
    """Each item is a `Holding`, or a pattern for one step or fault. The world then runs to its end.

    Raises `Violation`.
    """
    state, played = world.start, Played([], [])

    def take(steps):
        nonlocal state
        label, state = min(steps, key=lambda step: step[0])
        played.trace.append(label)
        if broken := world.broken(state[1]):
            raise Violation(*broken, played.trace)

    for item in [*schedule, Holding("$^")]:
        if isinstance(item, Holding):
            while steps := [step for step in world.steps(state) if not re.search(item.pattern, step[0])]:
                take(steps)
        elif steps := [step for step in world.steps(state) + world.faults(state) if re.search(item, step[0])]:
            take(steps)
        else:
            played.impossible.append(item)
    if unsettled := world.unsettled(state):
        raise Violation(*unsettled, played.trace)
    return played
