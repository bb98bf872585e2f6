"""What the proofs look for."""

from enum import StrEnum


class Invariant(StrEnum):
    BYTES = "live pages hold exactly their own request's bytes"
    OWNER = "a page with a read in flight has no new owner"
    COUNTS = "each page is counted in exactly one state"
    PAGES = "once faults stop, every page comes back"
    PROGRESS = "once faults stop, every request ends"
    PROBES = "a worker leaves service for computing wrongly if and only if it does"
    TOKENS = "an answer has the right tokens, each once, or a clear error"


class Violation(AssertionError):
    def __init__(self, invariant, detail, trace=()):
        super().__init__(invariant, detail)
        self.invariant, self.detail, self.trace = invariant, detail, list(trace)

    def __str__(self):
        steps = (f"{number:3}. {step}" for number, step in enumerate(self.trace, 1))
        return "\n".join([*steps, f"Broken: {self.invariant}: {self.detail}"])
