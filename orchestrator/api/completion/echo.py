"""A prompt that a reply repeats or scores."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from orchestrator.config.errors import InvalidRequest
from orchestrator.text.detokenizer import Vocabulary
from workers.api.scores import PromptScores, Score

MAX_ECHOED_VALUES = 1 << 20
"""Over a reply's choices: each token of the prompt, and each alternative that is listed for it."""


@dataclass(eq=False)
class Echo:
    """A prompt's choices share it. Only the first has the prompt scored, since no cache spares that work."""

    tokens: Sequence[int]
    text: str
    """What goes before each answer. Empty where only the scores are wanted."""
    scores: PromptScores | None = None
    scored: asyncio.Event = field(default_factory=asyncio.Event)
    """Set with the first choice's first token."""

    def rows(self, alternatives: int) -> Iterator[tuple[int, Score]]:
        """Each token but the first, with its score."""
        assert self.scores
        return zip(self.tokens[1:], self.scores.rows(alternatives), strict=True)

    def offsets(self, vocabulary: Vocabulary) -> list[int]:
        """Where each token starts in `text`, which lacks what the tokenizer adds, such as a BOS."""
        spelled, starts = vocabulary.spell_out(self.tokens)
        added = spelled.find(self.text)
        if added < 0:  # The tokenizer has normalized the text.
            added = max(0, len(spelled) - len(self.text))
        return [min(max(0, start - added), len(self.text)) for start in starts]


def echoed_values(prompts: Sequence[Sequence[int]], n: int, alternatives: int | None, param: str) -> int:
    """Raises `InvalidRequest` past the limit."""
    count = sum(map(len, prompts)) * n * (1 + (alternatives or 0))
    if count > MAX_ECHOED_VALUES:
        raise InvalidRequest(
            f"`{param}` would list {count} tokens of prompts and their alternatives, over the limit of "
            f"{MAX_ECHOED_VALUES}. Ask for fewer prompts, choices or logprobs at once.",
            param=param,
        )
    return count
