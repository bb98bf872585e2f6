"""What the engine keeps for each request in vLLM's scheduler."""

from dataclasses import dataclass
from typing import Any

from workers.engines.base.grammar import Matcher
from workers.engines.base.sequence import Sequence


@dataclass(eq=False)
class VllmSequence(Sequence):
    """Its reservation is vLLM's allocation for an async load: blocks that vLLM leaves alone until told."""

    native: Any
    """vLLM's request. Its id is never reused, so a retry cannot be mistaken for an earlier attempt."""
    hit: int = 0
    """Tokens found in the prefix cache at the latest admission."""
    held: tuple[int, ...] | None = None
    """The pages of a reservation that proved to be all cached. vLLM allocates nothing for such a one."""
    matcher: Matcher | None = None

    @property
    def name(self) -> str:
        name: str = self.native.request_id
        return name
