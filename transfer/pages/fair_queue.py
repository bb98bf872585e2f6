"""The order of a waiting line: fair between tenants, and short work ahead of long."""

from collections.abc import Hashable


class FairQueue:
    """Fair queueing on a clock that counts tokens.

    A turn is the time at which the work would end, if each tenant had a server of its own and shared it among
    all of its work. The clock moves on as work is served, so every turn comes.
    """

    def __init__(self, fee: int) -> None:
        """`fee` is what any work costs besides its tokens, so that a flood of cached prompts is not free."""
        self._fee = fee
        self._now = 0
        self._turns: dict[Hashable, tuple[str, int]] = {}
        self._owed: dict[str, dict[Hashable, int]] = {}

    def take(self, holder: Hashable, tenant: str, tokens: int) -> int:
        """A turn for new work. Lower goes first."""
        cost, owed = tokens + self._fee, self._owed.setdefault(tenant, {})
        turn = self._now + cost + sum(min(cost, other) for other in owed.values())
        owed[holder], self._turns[holder] = cost, (tenant, turn)
        return turn

    def serve(self, holder: Hashable, tokens_left: int = 0) -> None:
        """Note progress. Work with no tokens left is forgotten."""
        if holder in self._turns:
            tenant, turn = self._turns[holder]
            left = self._owed[tenant][holder] = tokens_left and tokens_left + self._fee
            self._now = max(self._now, turn - left)
            if not left:
                self.forget(holder)

    def forget(self, holder: Hashable) -> None:
        if holder in self._turns:
            tenant, _ = self._turns.pop(holder)
            del self._owed[tenant][holder]
            if not self._owed[tenant]:
                del self._owed[tenant]
