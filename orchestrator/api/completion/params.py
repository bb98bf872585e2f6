"""What a caller asks for, in the one form into which every API translates."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.chat.conversation import Conversation, ResponseFormat
from workers.api.request import Sampling

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd and large, so that the choices of nearby seeds do not coincide.


@dataclass(frozen=True)
class RawPrompts:
    """Texts or token ids to continue as they are, with no chat format."""

    prompts: Sequence[str | Sequence[int]]
    add_special_tokens: bool
    """Whether a text gets the tokenizer's own framing, such as Llama's BOS."""
    response_format: ResponseFormat | None = None


@dataclass(frozen=True)
class CompletionParams:
    source: Conversation | RawPrompts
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
