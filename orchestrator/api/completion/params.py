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
    """With 0, only the prompt is wanted."""
    stop: Sequence[str]
    stop_tokens: Sequence[int]
    ignore_eos: bool
    salt: bytes
    session: str
    priority: int = 0
    rank: int = 0
    """As in `Request`. The caller's key has a say in these two."""
    min_tokens: int = 0
    keep_stop: bool = False
    """Whether the text ends with the stop string or token that ended it."""
    thinking_budget: int | None = None
    echo: bool = False
    """Whether each answer follows its prompt. With logprobs, so do the prompt's."""
    prompt_logprobs: int | None = None
    max_prompt_tokens: int | None = None
    """The length to which the caller wants a prompt cut. None ever is, so a longer one is refused."""

    @property
    def prompt_alternatives(self) -> int | None:
        """How many of the best tokens a worker must list at each position of the prompt, if it scores it."""
        wanted = self.prompt_logprobs, self.sampling.logprobs if self.echo else None
        return max((count for count in wanted if count is not None), default=None)

    def seed_for(self, choice: int) -> int:
        """The first choice has the caller's own seed, so its answer does not depend on `n`."""
        if self.seed is None:
            return secrets.randbits(64)
        return (self.seed + choice * _SEED_STRIDE) % 2**64
