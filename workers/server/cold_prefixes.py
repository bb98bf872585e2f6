"""Requests that share a cold prefix wait for the first of them, so that it is computed and moved once."""

import asyncio
from dataclasses import dataclass, field

from workers.api.request import Request

MIN_SHARED_TOKENS = 32
_GLANCE_TOKENS = 16


@dataclass(eq=False)
class Leader:
    """A request that is getting its prompt's pages."""

    request: Request
    middle: int
    """Whoever shares its prompt this far gains at least half of what it waits for."""
    done: asyncio.Event = field(default_factory=asyncio.Event)
    succeeded: bool = False

    def leads(self, request: Request, hit: int) -> bool:
        ours, theirs, end = self.request, request, self.middle
        return (
            hit < end
            and (ours.salt, ours.tenant) == (theirs.salt, theirs.tenant)
            and ours.priority <= theirs.priority
            and all(
                list(ours.prompt[start:end]) == list(theirs.prompt[start:end])
                for start in (end - _GLANCE_TOKENS, 0)
            )
        )


class ColdPrefixes:
    def __init__(self) -> None:
        self._leaders: dict[str, Leader] = {}

    def leader_for(self, request: Request, hit: int) -> Leader | None:
        """`hit` is how much of the request this worker has cached."""
        return next((leader for leader in self._leaders.values() if leader.leads(request, hit)), None)

    def lead(self, request: Request, hit: int) -> None:
        if (half := (len(request.prompt) - hit) // 2) >= MIN_SHARED_TOKENS:
            self._leaders[request.id] = Leader(request, hit + half)

    def end(self, request_id: str, *, succeeded: bool) -> None:
        """At its first token its pages are in the cache. If it ends without one, another leads."""
        if leader := self._leaders.pop(request_id, None):
            leader.succeeded = succeeded
            leader.done.set()
