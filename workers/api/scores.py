"""The logprobs of a prompt's tokens. They stay in flat arrays, since there may be a million."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Score(NamedTuple):
    logprob: float
    rank: int
    """How many tokens are at least as likely, itself included."""
    top_logprobs: list[tuple[int, float]]


@dataclass(frozen=True)
class PromptScores:
    """A row for each token but the first, which nothing predicts. All rows have as many of the best."""

    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    ranks: "array[int]" = field(default_factory=lambda: array("i"))
    top_tokens: "array[int]" = field(default_factory=lambda: array("i"))
    top_logprobs: "array[float]" = field(default_factory=lambda: array("f"))

    def extend(self, logprobs: bytes, ranks: bytes, top_tokens: bytes, top_logprobs: bytes) -> None:
        """Add rows, given as float32s and int32s."""
        self.logprobs.frombytes(logprobs)
        self.ranks.frombytes(ranks)
        self.top_tokens.frombytes(top_tokens)
        self.top_logprobs.frombytes(top_logprobs)

    def rows(self, alternatives: int) -> Iterator[Score]:
        """With that many of the best at most."""
        width = len(self.top_tokens) // max(1, len(self.logprobs))
        for row, (logprob, rank) in enumerate(zip(self.logprobs, self.ranks, strict=True)):
            best = slice(row * width, row * width + min(width, alternatives))
            yield Score(logprob, rank, list(zip(self.top_tokens[best], self.top_logprobs[best], strict=True)))
