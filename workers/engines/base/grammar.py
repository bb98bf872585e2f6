"""Holds an answer to an llguidance grammar, and to its limits. No torch.

The libraries are imported on first use, so that an engine runs without them.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from workers.engines.base.limits import Bitmask, Limit, every_token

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
    """Where one answer stands in its grammar, if it has one, and in its limits."""

    def __init__(
        self, matcher: "LLMatcher | None", limits: Sequence[Limit] = (), vocab_size: int = 0
    ) -> None:
        """Without a grammar, `vocab_size` sizes the masks."""
        self._matcher, self._limits, self._vocab_size = matcher, limits, vocab_size
        self._check("the grammar is not valid")

    @classmethod
    def compile(cls, tokenizer: "LLTokenizer", grammar: str) -> "Matcher":
        """Can take seconds, and releases the GIL.

        llguidance's own limits bound the lexer and each mask, but not all of this. The router sends only
        grammars that it has compiled within its limits of time and memory.
        """
        from llguidance import LLMatcher, LLParserLimits

        return cls(LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)))

    def within(self, limits: Sequence[Limit]) -> "Matcher":
        """The same, with limits. It shares this one's state, so go on with a copy from `after`."""
        return Matcher(self._matcher, limits, self._vocab_size)

    def after(self, generated: Collection[int]) -> "Matcher":
        """A copy that has taken these tokens."""
        grammar = None if self._matcher is None else self._matcher.deep_copy()
        copy = Matcher(grammar, self._limits, self._vocab_size)
        for token in generated:
            copy._advance_limits(token)
        if generated and copy._matcher is not None:
            copy._matcher.consume_tokens(list(generated))
            copy._check("the answer so far does not follow the grammar")
        return copy

    def may_forbid(self, ahead: int = 0) -> bool:
        """Whether the next token, or one of `ahead` more, may need a mask."""
        return self._matcher is not None or any(limit.free_tokens <= ahead for limit in self._limits)

    def bitmask(self) -> Bitmask:
        if self._matcher is None:
            mask = every_token(self._vocab_size)
        else:
            mask = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.int32)
            self._check("the grammar cannot go on")
        for limit in self._limits:
            mask = limit.narrow(mask)
        return mask

    def forbidden(self) -> npt.NDArray[np.bool_]:
        """For each token, and some padding, whether it cannot come next."""
        return np.unpackbits(~self.bitmask().view(np.uint8), bitorder="little").view(np.bool_)

    def advance(self, token: int) -> bool:
        """Take a token, and return whether the answer is complete."""
        self._advance_limits(token)
        if self._matcher is None:
            return False
        self._matcher.consume_token(token)
        self._check("the grammar cannot go on")
        return self._matcher.is_stopped()

    def _advance_limits(self, token: int) -> None:
        if self._limits:
            self._limits = [after for limit in self._limits if (after := limit.after(token))]

    def _check(self, problem: str) -> None:
        if self._matcher is not None and self._matcher.is_error():
            raise GrammarError(f"{problem}: {' '.join(self._matcher.get_error().split())[:_LONGEST_MESSAGE]}")
