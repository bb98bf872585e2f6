"""The order of a queue: fair between tenants, and short work ahead of long."""

from collections.abc import Hashable


class FairQueue:
    """Fair queueing on a clock that counts tokens.

    Work is ordered by its *virtual finish time*: when it would end, if each tenant had a server of its own
    and shared it among all of its work. The clock moves on as work is served, so none waits for ever.
    """

    def __init__(self, fee: int) -> None:
        """`fee` is what any work costs besides its tokens, so that a flood of cached prompts is not free."""
        self._fee = fee
        self._now = 0
        self._finish_times: dict[Hashable, tuple[str, int]] = {}
        self._owed: dict[str, dict[Hashable, int]] = {}

    def take(self, holder: Hashable, tenant: str, tokens: int) -> int:
        """The virtual finish time of new work. Lower goes first."""
        cost, owed = tokens + self._fee, self._owed.setdefault(tenant, {})
        finish_time = self._now + cost + sum(min(cost, other) for other in owed.values())
        owed[holder], self._finish_times[holder] = cost, (tenant, finish_time)
        return finish_time

    def serve(self, holder: Hashable, tokens_left: int = 0) -> None:
        """Note progress. Work with no tokens left is forgotten."""
        if holder in self._finish_times:
            tenant, finish_time = self._finish_times[holder]
            left = self._owed[tenant][holder] = tokens_left and tokens_left + self._fee
            self._now = max(self._now, finish_time - left)
            if not left:
                self.forget(holder)

    def forget(self, holder: Hashable) -> None:
        if holder in self._finish_times:
            tenant, _ = self._finish_times.pop(holder)
            del self._owed[tenant][holder]
            if not self._owed[tenant]:
                del self._owed[tenant]
