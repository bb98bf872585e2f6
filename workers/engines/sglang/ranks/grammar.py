"""Baton's matchers as SGLang's grammar objects, so that grammars and limits mean the same on every engine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from llguidance.torch import apply_token_bitmask_inplace

from workers.engines.base.grammar import GrammarError, Matcher


class Grammar:
    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.failure = ""
        self.finished = False
        self.current_token: int | None = None
        self._complete = False

    def __repr__(self) -> str:
        """Ranks compare it."""
        return "Grammar()"

    def accept_token(self, token: int) -> None:
        self.current_token = token
        try:
            self._complete = self._complete or self.matcher.advance(token)
        except GrammarError as error:
            self.failure = self.failure or str(error)
        if self.failure:
            raise ValueError(self.failure)

    def is_terminated(self) -> bool:
        return self._complete

    def fill_vocab_mask(self, vocab_mask: torch.Tensor, row: int) -> None:
        try:
            _fill(self.matcher, vocab_mask, row)
        except GrammarError as error:
            self.failure = str(error)

    @staticmethod
    def fill_vocab_mask_batched(entries: Sequence[Any], vocab_mask: torch.Tensor) -> None:
        for entry in entries:
            entry.grammar.fill_vocab_mask(vocab_mask, entry.row)

    @staticmethod
    def allocate_vocab_mask(vocab_size: int, batch_size: int, device: str) -> torch.Tensor:
        return torch.full((batch_size, -(-vocab_size // 32)), -1, dtype=torch.int32)

    @staticmethod
    def move_vocab_mask(vocab_mask: torch.Tensor, device: str) -> torch.Tensor:
        return vocab_mask.to(device, non_blocking=True)

    @staticmethod
    def apply_vocab_mask(logits: torch.Tensor, vocab_mask: torch.Tensor) -> None:
        apply_token_bitmask_inplace(logits, vocab_mask)


class _Drafts:
    """A grammar as it would be after some drafts. It works on copies, since some cannot be rolled back."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._path: list[int] = []
        self._ahead: Matcher | None = None
        self._complete = grammar.is_terminated()

    def accept_token(self, token: int) -> None:
        try:
            ahead, self._ahead = self._ahead or self._grammar.matcher.after(self._path), None
            self._complete = ahead.advance(token)
        except GrammarError as error:
            raise ValueError(str(error)) from None
        self._ahead = ahead
        self._path.append(token)

    def rollback(self, count: int) -> None:
        del self._path[-count:]
        self._ahead, self._complete = None, False

    def is_terminated(self) -> bool:
        return self._complete

    def fill_vocab_mask(self, vocab_mask: torch.Tensor, row: int) -> None:
        if self._ahead is None:
            self._grammar.fill_vocab_mask(vocab_mask, row)
        else:
            # If the answer does take this path, its own matcher meets the same error.
            with suppress(GrammarError):
                _fill(self._ahead, vocab_mask, row)


def traverse_drafts(
    original: Callable[..., None],
    children: Any,
    siblings: Any,
    tokens: Any,
    grammar: Grammar,
    *rest: Any,
    **more: Any,
) -> None:
    original(children, siblings, tokens, _Drafts(grammar), *rest, **more)


def _fill(matcher: Matcher, vocab_mask: torch.Tensor, row: int) -> None:
    if matcher.may_forbid():
        np.copyto(vocab_mask.numpy()[row], matcher.bitmask()[: vocab_mask.shape[1]])
