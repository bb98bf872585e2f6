"""What the engine keeps for each request in vLLM's scheduler."""

import asyncio
from dataclasses import dataclass
from typing import Any

from transfer.pages.reservations import PrefillJob, Reservation
from workers.api.request import Request
from workers.engines.base.grammar import Matcher


@dataclass(eq=False)
class Entry:
    native: Any
    """vLLM's request. Its id is never reused, so a retry cannot be mistaken for an earlier attempt."""
    hit: int = 0
    """Tokens found in the prefix cache at the latest admission."""
    cached_tokens: int | None = None
    """Tokens that no worker computed for this entry; known once it is first admitted."""

    @property
    def name(self) -> str:
        name: str = self.native.request_id
        return name


@dataclass(eq=False, kw_only=True)
class Job(Entry):
    job: PrefillJob


@dataclass(eq=False, kw_only=True)
class Generation(Entry):
    """With a handoff it starts as a claim, and vLLM's allocation for an async load is the reservation."""

    request: Request
    granted: asyncio.Event | None = None
    """Set on a claim, until its reservation is committed."""
    reservation: Reservation | None = None
    loading: bool = False
    """vLLM holds blocks for it that it will neither cache, use nor free until told."""
    held: tuple[int, ...] = ()
    """Until its commit, the pages of a claim that proved to be all cached. vLLM allocates nothing for it."""
    compiling: asyncio.Task[None] | None = None
    matcher: Matcher | None = None
    sampling: bool = False
    """It has been scheduled to sample, so its last token is fed back."""
