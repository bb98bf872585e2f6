"""Visits every state that a world can reach with up to so many faults, and checks the invariants."""

import gc
from array import array
from collections import defaultdict
from typing import NamedTuple

from tests.proof.violation import Invariant, Violation


class Explored(NamedTuple):
    states: int
    steps: int
    """Transitions other than faults."""


def explore(world, faults):
    """Raises `Violation`. The search is breadth-first, so its trace has the fewest faults and few steps."""
    search = _Search(world)
    gc.disable()  # Nothing here is garbage, and looking for it takes as long as the search.
    try:
        return search.run(faults)
    finally:
        gc.enable()


class _Search:
    """States are numbered as they are found. One that fewer faults can reach is not visited again."""

    def __init__(self, world):
        self._world = world
        self._numbers = {}
        self._states = []
        self._parents = array("l")
        self._successors = {}

    def run(self, faults):
        seeds = {0: [(-1, None)]}
        for _ in range(faults + 1):
            seeds = self._close(seeds)
        self._check_termination()
        return Explored(len(self._states), sum(map(len, self._successors.values())))

    def _close(self, seeds):
        """Take one fault from each seed, and then any steps. Seeds and new states are listed by depth."""
        world, numbers, found = self._world, self._numbers, defaultdict(list)
        depth = 0
        while depth <= max([*seeds, *found], default=0):
            level = []
            for parent, state in seeds.get(depth, ()):
                for _, after in world.faults(state) if state else [("", world.start)]:
                    if after not in numbers:
                        self._add(after, parent, level)
            for parent, state in found.get(depth, ()):
                steps = world.steps(state)
                if not steps and (unsettled := world.unsettled(state)):
                    raise Violation(*unsettled, self._trace(parent))
                self._successors[parent] = tuple(
                    [numbers.get(after) or self._add(after, parent, level) for _, after in steps]
                )
            depth += 1
            if level:
                found[depth] = level
        return found

    def _add(self, state, parent, level):
        number = self._numbers.setdefault(state, len(self._states))
        if number == len(self._states):
            self._states.append(state)
            self._parents.append(parent)
            level.append((number, state))
            if broken := self._world.broken(state[1]):
                raise Violation(*broken, self._trace(number))
        return number

    def _check_termination(self):
        """Every last state is settled. If no steps form a cycle, every run without new faults reaches one."""
        entering = [0] * len(self._states)
        for successors in self._successors.values():
            for number in successors:
                entering[number] += 1
        ready = [number for number, count in enumerate(entering) if not count]
        while ready:
            for number in self._successors[ready.pop()]:
                entering[number] -= 1
                if not entering[number]:
                    ready.append(number)
        for number, count in enumerate(entering):
            if count:
                raise Violation(Invariant.PROGRESS, "steps can go round for ever", self._trace(number))

    def _trace(self, number):
        labels = []
        while (parent := self._parents[number]) >= 0:
            before = self._states[parent]
            steps = {after: f"FAULT: {label}" for label, after in self._world.faults(before)}
            steps |= {after: label for label, after in self._world.steps(before)}
            labels.append(steps[self._states[number]])
            number = parent
        return labels[::-1]
