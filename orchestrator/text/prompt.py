"""A prompt, ready for a worker."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: Sequence[int]
    """An array, at 4 bytes a token where a list takes 40."""
    in_reasoning: bool = False
    """Whether the answer starts with reasoning, whose block the prompt has opened."""
