"""What the engine keeps for each request in vLLM's scheduler."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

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
    spoiled: bool = False
    """Its reservation's hits may be damaged, so it starts anew once that is committed."""
    reported: bool = False
    """Whether a job's lease has heard of its blocks."""

    @property
    def is_running(self) -> bool:
        return bool(self.native.status == RequestStatus.RUNNING)

    @property
    def name(self) -> str:
        name: str = self.native.request_id
        return name
