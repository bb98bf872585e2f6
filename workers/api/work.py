"""What an engine's steps have computed, and how long they took. Routers compare workers' speeds by it."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import add, sub
from typing import Self


@dataclass(frozen=True)
class Work:
    """Each count is something that a step's time grows with."""

    seconds: float = 0.0
    """Spent in the model: neither idle nor waiting for pages."""
    steps: int = 0
    tokens: int = 0
    context_tokens: int = 0
    """The length of each sequence in each step: how much of the cache was read."""
    attended_tokens: int = 0
    """The length of its sequence, for each token computed."""

    @classmethod
    def of_step(cls, seconds: float, spans: Collection[tuple[int, int]]) -> Self:
        """`spans` has, for each sequence, the tokens computed and its length with them."""
        return cls(
            seconds,
            steps=1,
            tokens=sum(count for count, _ in spans),
            context_tokens=sum(length for _, length in spans),
            attended_tokens=sum(count * length for count, length in spans),
        )

    @property
    def counts(self) -> tuple[int, ...]:
        return self.steps, self.tokens, self.context_tokens, self.attended_tokens

    def __add__(self, other: "Work") -> "Work":
        return Work(self.seconds + other.seconds, *map(add, self.counts, other.counts))

    def __sub__(self, other: "Work") -> "Work":
        return Work(self.seconds - other.seconds, *map(sub, self.counts, other.counts))
