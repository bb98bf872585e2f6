"""Holds an answer to an llguidance grammar. No torch.

The libraries are imported on first use, so that an engine runs without them.
"""

from collections.abc import Collection, Sequence
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from workers.checkpoint.files import Checkpoint

if TYPE_CHECKING:
    from llguidance import LLTokenizer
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
    """Where one answer stands in its grammar. Compiling can take a second, and releases the GIL."""

    def __init__(self, tokenizer: "LLTokenizer", grammar: str, generated: Collection[int] = ()) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self._matcher = LLMatcher(
            tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        self._check("the grammar is not valid")
        if generated:
            self._matcher.consume_tokens(list(generated))
            self._check("the answer so far does not follow the grammar")

    def forbidden(self) -> npt.NDArray[np.bool_]:
        """For each token, and some padding, whether it cannot come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check("the grammar cannot go on")
        return np.unpackbits(~mask, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> bool:
        """Take a token, and return whether the answer is complete."""
        self._matcher.consume_token(token)
        self._check("the grammar cannot go on")
        return self._matcher.is_stopped()

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"{problem}: {' '.join(self._matcher.get_error().split())[:_LONGEST_MESSAGE]}")


class Grammars:
    """Makes matchers for one model, from any thread. The tokenizer is loaded when first needed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()

    def matcher(self, grammar: str, generated: Collection[int]) -> Matcher:
        from tokenizers import Tokenizer

        with self._lock:
            if self._tokenizer is None:
                checkpoint = self._checkpoint
                tokenizer = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
                tokenizer.no_padding()
                tokenizer.no_truncation()
                self._tokenizer = grammar_tokenizer(tokenizer, checkpoint.vocab_size, checkpoint.stop_tokens)
        return Matcher(self._tokenizer, grammar, generated)
