"""The one internal request, into which every API translates."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.chat.conversation import Conversation
from workers.api.request import Sampling

RawPrompts = Sequence[str | list[int]]

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd and large, so that the choices of nearby seeds do not coincide.


@dataclass(frozen=True)
class Options:
    """How to generate."""

    sampling: Sampling
    """Its seed is not used: see `seed_for`."""
    seed: int | None
    n: int
    max_tokens: int | None
    stop: Sequence[str]
    stop_tokens: Sequence[int]
    ignore_eos: bool
    salt: bytes
    priority: int
    session: str

    def seed_for(self, choice: int) -> int:
        """The first choice has the caller's own seed, so its answer does not depend on `n`."""
        if self.seed is None:
            return secrets.randbits(64)
        return (self.seed + choice * _SEED_STRIDE) % 2**64


@dataclass(frozen=True)
class Job:
    source: Conversation | RawPrompts
    options: Options
    add_special_tokens: bool = True
    """Whether a raw text gets the tokenizer's own framing, such as Llama's BOS."""
