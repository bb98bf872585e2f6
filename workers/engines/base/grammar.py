"""Holds an answer to an llguidance grammar. No torch.

The libraries are imported on first use, so that an engine runs without them.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from tokenizers import Tokenizer

_LONGEST_MESSAGE = 500


class GrammarError(Exception):
    """A grammar does not compile, is too complex, or does not allow the answer so far."""


def grammar_tokenizer(tokenizer: "Tokenizer", vocab_size: int, stop_tokens: Sequence[int]) -> "LLTokenizer":
    """llguidance's view of a tokenizer. `vocab_size` is the model's, which may be padded."""
    from llguidance import LLTokenizer

    size = max(vocab_size, tokenizer.get_vocab_size())
    return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=list(stop_tokens) or None)


class Matcher:
    """Where one answer stands in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._check("the grammar is not valid")

    @classmethod
    def compile(cls, tokenizer: "LLTokenizer", grammar: str) -> "Matcher":
        """Can take seconds, and releases the GIL.

        llguidance's own limits bound the lexer and each mask, but not all of this. The router sends only
        grammars that it has compiled within its limits of time and memory.
        """
        from llguidance import LLMatcher, LLParserLimits

        return cls(LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)))

    def after(self, generated: Collection[int]) -> "Matcher":
        """A copy that has taken these tokens."""
        copy = Matcher(self._matcher.deep_copy())
        if generated:
            copy._matcher.consume_tokens(list(generated))
            copy._check("the answer so far does not follow the grammar")
        return copy

    def bitmask(self) -> npt.NDArray[np.int32]:
        """A bit for each token, and some padding, from the lowest bit on. It is set if the token may come."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.int32)
        self._check("the grammar cannot go on")
        return mask

    def forbidden(self) -> npt.NDArray[np.bool_]:
        """For each token, and some padding, whether it cannot come next."""
        return np.unpackbits(~self.bitmask().view(np.uint8), bitorder="little").view(np.bool_)

    def advance(self, token: int) -> bool:
        """Take a token, and return whether the answer is complete."""
        self._matcher.consume_token(token)
        self._check("the grammar cannot go on")
        return self._matcher.is_stopped()

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"{problem}: {' '.join(self._matcher.get_error().split())[:_LONGEST_MESSAGE]}")
