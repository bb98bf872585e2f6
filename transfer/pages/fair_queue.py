"""The order of a queue: fair between tenants, and within one by priority, then short work ahead of long."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

H = TypeVar("H", bound=Hashable)


@dataclass(slots=True)
class _Work:
    tenant: str
    priority: int
    finish_time: int
    owed: int


class FairQueue(Generic[H]):
    """Fair queueing on a clock that counts tokens.

    Work is ordered by its *virtual finish time*: when it would end, if each tenant had a server of its own
    and shared it among its most urgent work. The clock moves on as work is served, so no tenant waits for
    ever. Priority never makes a time earlier: it only delays the tenant's own less urgent work.
    """

    def __init__(self, fee: int) -> None:
        """`fee` is what any work costs besides its tokens, so that a flood of cached prompts is not free."""
        self._fee = fee
        self._now = 0
        self._work: dict[H, _Work] = {}
        self._by_tenant: dict[str, dict[H, _Work]] = {}

    def take(self, holder: H, tenant: str, tokens: int, priority: int = 0) -> dict[H, int]:
        """The virtual finish times of new work, and of any that it has delayed. Lower goes first."""
        cost, own = tokens + self._fee, self._by_tenant.setdefault(tenant, {})
        start = max([self._now, *(work.finish_time for work in own.values() if work.priority < priority)])
        last = start + cost + sum(min(cost, work.owed) for work in own.values() if work.priority == priority)
        times = {holder: last}
        delayed = [item for item in own.items() if item[1].priority > priority]
        for other, work in sorted(delayed, key=lambda item: item[1].finish_time):
            last = times[other] = work.finish_time = max(work.finish_time + cost, last + 1)
        own[holder] = self._work[holder] = _Work(tenant, priority, times[holder], cost)
        return times

    def serve(self, holder: H, tokens_left: int = 0) -> None:
        """Note progress. Work with no tokens left keeps its place, for as long as it may be preempted."""
        if (work := self._work.get(holder)) and work.owed:
            work.owed = tokens_left and tokens_left + self._fee
            self._now = max(self._now, work.finish_time - work.owed)

    def forget(self, holder: H) -> None:
        if work := self._work.pop(holder, None):
            del self._by_tenant[work.tenant][holder]
            if not self._by_tenant[work.tenant]:
                del self._by_tenant[work.tenant]
