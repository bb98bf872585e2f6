"""Sizes the pools toward latency targets within a budget. A pure function: no clock, no I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

TICK_SECONDS = 5.0
# The hysteresis: a pool grows soon above its target, and shrinks late and only far below it.
TICKS_TO_GROW = 3
TICKS_TO_SHRINK = 60
SPARE_BELOW = 0.7
"""A pool can spare a worker if its pressure would stay below this without it."""


@dataclass(frozen=True)
class Targets:
    first_token_seconds: float
    token_gap_seconds: float
    budget: int
    """For both pools together."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """What a worker of each pool takes of the budget, if not 1."""

    def room(self, sizes: Mapping[str, int], role: str) -> int:
        """How many more workers of `role` fit the budget. Negative if the pools are over it."""
        spent = sum(size * self.costs.get(pool, 1) for pool, size in sizes.items())
        return math.floor(round((self.budget - spent) / self.costs.get(role, 1), 6))


@dataclass(frozen=True)
class PoolLoad:
    size: int
    ready: int
    waiting: int
    running: int
    queued: int = 0
    """The requests that the routers hold until this pool has room."""
    idle: int = 0
    """The ready workers that have no request."""

    @property
    def requests(self) -> int:
        return self.queued + self.waiting + self.running


@dataclass(frozen=True)
class Observation:
    """One tick. A latency is the mean over the tick, or None if there was no such token."""

    pools: Mapping[str, PoolLoad]
    first_token_seconds: float | None
    token_gap_seconds: float | None
    stalled_seconds: float = 0.0
    """For how long the routers have held requests, with no first token for any."""


Streaks = Mapping[str, int]
"""For each pool, the ticks in a row over its target (positive) or with a worker to spare (negative)."""


def plan(seen: Observation, streaks: Streaks, targets: Targets) -> tuple[dict[str, int], dict[str, int]]:
    """The new size of each pool, and the streaks to pass in at the next tick. An empty pool stays empty."""
    empty = {role: 0 for role, pool in seen.pools.items() if not pool.size and role != "decode"}
    seen = replace(seen, pools={role: pool for role, pool in seen.pools.items() if role not in empty})
    most = {role: _useful_size(seen, role) for role in seen.pools}
    pressures = _pressures(seen, targets)
    runs = {role: _extend(streaks.get(role, 0), pool, pressures[role]) for role, pool in seen.pools.items()}
    sizes = {role: pool.size for role, pool in seen.pools.items()}
    for role in sizes:
        if runs[role] <= -TICKS_TO_SHRINK:
            sizes[role] -= 1
    for role in sorted(sizes, key=lambda role: -(pressures[role] or 0)):
        if runs[role] >= TICKS_TO_GROW and sizes[role] < most[role]:
            # With the budget spent, a pool that has a worker to spare gives it up early.
            for other in sizes:
                full = targets.room(sizes, role) < 1
                if full and -TICKS_TO_SHRINK < runs[other] <= -TICKS_TO_GROW:
                    sizes[other] -= 1
            wanted = max(sizes[role] + 1, math.ceil(sizes[role] * min(pressures[role] or 1, 2)))
            sizes[role] += max(0, min(min(wanted, most[role]) - sizes[role], targets.room(sizes, role)))
    while targets.room(sizes, "decode") < 0 and max(sizes.values()) > 1:
        sizes[min((role for role in sizes if sizes[role] > 1), key=lambda role: pressures[role] or 0)] -= 1
    return empty | sizes, {role: runs[role] if sizes[role] == seen.pools[role].size else 0 for role in sizes}


def _useful_size(seen: Observation, role: str) -> int:
    """A worker beyond one for each request would be idle, however late the tokens are."""
    pool = seen.pools[role]
    if role == "prefill":  # A prompt also counts as waiting on its decode worker.
        return pool.queued + max(pool.waiting + pool.running, seen.pools["decode"].waiting)
    return max(1, pool.requests)


def _pressures(seen: Observation, targets: Targets) -> dict[str, float | None]:
    """Each pool's latency as a multiple of its target. None if requests wait and nothing tells how long."""
    first = (seen.first_token_seconds or seen.stalled_seconds) / targets.first_token_seconds
    gap = (seen.token_gap_seconds or 0) / targets.token_gap_seconds
    prefill, decode = seen.pools.get("prefill"), seen.pools["decode"]
    blame_decode = prefill is None or _wait_for_decode(prefill, decode, gap)
    unknown = seen.first_token_seconds is None and first <= 1
    pressures: dict[str, float | None] = {"decode": max(gap, first) if blame_decode else gap}
    if unknown and decode.queued and gap <= 1:
        pressures["decode"] = None
    if prefill is not None:
        if unknown and prefill.waiting + prefill.queued:
            pressures["prefill"] = None
        else:
            pressures["prefill"] = min(first, 1) if blame_decode else first
    return pressures


def _wait_for_decode(prefill: PoolLoad, decode: PoolLoad, gap: float) -> bool:
    """Whether first tokens wait for room on a decode worker, where more prefill workers would not help."""
    if prefill.queued or decode.queued:
        return decode.queued >= prefill.queued
    if prefill.waiting or not decode.waiting:
        return False
    # A decode worker whose cache is full steps quickly. Then requests wait while a prefill worker is idle.
    return gap > SPARE_BELOW or prefill.running < min(prefill.size, decode.waiting)


def _extend(streak: int, pool: PoolLoad, pressure: float | None) -> int:
    if pool.ready != pool.size:
        return 0  # The last change has not had its effect yet.
    if pool.idle:
        # Whatever makes the tokens late, it is no lack of workers here.
        return min(streak, 0) - 1 if pool.size > 1 and not pool.queued else 0
    if pressure is None:
        return max(streak, 0)
    if pressure > 1:
        return max(streak, 0) + 1
    if pool.size > 1 and not pool.queued and pressure * pool.size / (pool.size - 1) < SPARE_BELOW:
        return min(streak, 0) - 1
    return 0
