"""`min_tokens` and the thinking budget, as masks. No torch.

Each is an immutable value that follows from the answer's tokens alone, so any worker can rebuild it.
"""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import numpy as np
import numpy.typing as npt

from workers.api.request import ThinkingBudget

Bitmask = npt.NDArray[np.int32]
"""A bit for each token, and some padding, from the lowest bit on. It is set if the token may come."""

_GRACE_TOKENS = 8
"""How far reasoning may overrun its budget to finish a character."""
_LONGEST_CHARACTER = 4


class Limit(Protocol):
    def after(self, token: int) -> "Limit | None":
        """None once it can forbid nothing more."""

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens it is sure to leave alone."""

    def narrow(self, mask: Bitmask) -> Bitmask:
        """A mask that allows some of what `mask` allows, and never nothing."""


@dataclass(frozen=True, slots=True)
class MinTokens:
    lacking: int
    stop_tokens: Sequence[int]
    free_tokens: int = 0

    def after(self, token: int) -> "MinTokens | None":
        return MinTokens(self.lacking - 1, self.stop_tokens) if self.lacking > 1 else None

    def narrow(self, mask: Bitmask) -> Bitmask:
        narrowed = mask.copy()
        for token in self.stop_tokens:
            narrowed.view(np.uint8)[token >> 3] &= 0xFF ^ (1 << (token & 7))
        return narrowed if narrowed.any() else mask


@dataclass(frozen=True, slots=True)
class Thinking:
    """It reads the answer's text, as the router's parser does, since a model can spell a tag in pieces."""

    budget: ThinkingBudget
    bytes_of: Callable[[int], bytes]
    free_tokens: int
    """Below 0 once the budget is overrun."""
    unopened: bytes
    """What the answer has yet to spell of the opening tag."""
    tail: bytes = b""
    forced: int = 0
    """How many of the closing tokens the answer ends with."""

    @classmethod
    def start(cls, budget: ThinkingBudget, bytes_of: Callable[[int], bytes]) -> "Thinking":
        return cls(budget, bytes_of, budget.tokens, budget.opening.encode())

    def after(self, token: int) -> "Thinking | None":
        data, closing = self.bytes_of(token), self.budget.closing.encode()
        if self.unopened and self.unopened == self.budget.opening.encode():
            data = data.lstrip()  # Line breaks may come before the tag.
        tail, tokens = self.tail + data, self.budget.closing_tokens
        forced = self.forced + 1 if token == tokens[self.forced] else int(token == tokens[0])
        opens = data.startswith(self.unopened) or self.unopened.startswith(data)
        if not opens or closing in tail or forced == len(tokens):
            return None
        return replace(
            self,
            free_tokens=self.free_tokens - 1,
            unopened=self.unopened[len(data) :],
            tail=tail[-max(len(closing), _LONGEST_CHARACTER) :],
            forced=forced,
        )

    def narrow(self, mask: Bitmask) -> Bitmask:
        if self.free_tokens > 0 or self.unopened:
            return mask
        in_character = codecs.utf_8_decode(self.tail, "ignore", False)[1] < len(self.tail)
        if in_character and -self.free_tokens < _GRACE_TOKENS:
            return mask
        token, narrowed = self.budget.closing_tokens[self.forced], np.zeros_like(mask)
        narrowed.view(np.uint8)[token >> 3] = mask.view(np.uint8)[token >> 3] & (1 << (token & 7))
        return narrowed if narrowed.any() else mask


@cache
def every_token(vocab_size: int) -> Bitmask:
    allowed = np.arange(-(-vocab_size // 32) * 32) < vocab_size
    return np.packbits(allowed, bitorder="little").view(np.int32)
