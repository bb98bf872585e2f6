"""Changes the pools' sizes for an operator or for the planner, and keeps the two out of each other's way."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from orchestrator.config.errors import InvalidRequest
from orchestrator.operations.dashboard import Dashboard
from orchestrator.operations.overview import Overview, Total
from orchestrator.operations.planner import TICK_SECONDS, Observation, PoolLoad, Streaks, Targets, plan

log = logging.getLogger(__name__)

NOTE_KEYS = ("held", "planned")


class Notes(Protocol):
    """Small JSON values that all routers share, and that outlive any of them."""

    async def get(self, key: str) -> Any: ...

    async def put(self, key: str, value: Any) -> None: ...


class Scaler:
    def __init__(
        self,
        dashboard: Dashboard,
        notes: Notes,
        targets: Targets | None,
        check: Callable[[Mapping[str, int]], Awaitable[None]] | None = None,
        *,
        needs_prefill: bool = False,
    ) -> None:
        """Without `targets` there is no planner. `check` raises `InvalidRequest` for sizes that cannot be."""
        self.targets = targets
        self._dashboard = dashboard
        self._notes = notes
        self._check = check
        self._needs_prefill = needs_prefill
        self._stalled_seconds = 0.0
        self._streaks: Streaks = {}
        self._previous: Overview | None = None

    async def state(self) -> dict[str, Any]:
        pools = {role: size._asdict() for role, size in (await self._dashboard.sizes()).items()}
        planner = "off" if self.targets is None else "held" if await self._notes.get("held") else "on"
        return {"pools": pools, "planner": planner}

    async def scale(self, sizes: Mapping[str, int]) -> None:
        """A manual change, which holds until `release`."""
        if self._needs_prefill and sizes.get("prefill") == 0:
            raise InvalidRequest(
                "These decode workers cannot compute a prompt, so keep a prefill worker, "
                "or restart the server with --prefill 0 (prefill.replicas in the chart)."
            )
        pools = await self._dashboard.sizes()
        current = {role: size.target for role, size in pools.items()}
        if self._check and any(workers > current.get(role, 0) for role, workers in sizes.items()):
            await self._check(current | dict(sizes))
        for role, workers in sizes.items():
            if workers and role not in pools:
                raise InvalidRequest(f"This application has no {role} pool.")
        await self._notes.put("held", True)
        for role, workers in sizes.items():
            if role in pools:
                await self._dashboard.scale(role, workers)
                log.info("Scaling %s to %d, as an operator asked", role, workers)

    async def release(self) -> None:
        await self._notes.put("planned", None)
        await self._notes.put("held", False)

    async def run(self, look: Callable[[], Awaitable[Overview]], leads: Callable[[], bool]) -> None:
        """Run the planner, if there is one, whenever this router is the one that `leads`."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                if self.targets and leads():
                    await self.tick(await look())
                else:
                    self._streaks, self._previous, self._stalled_seconds = {}, None, 0.0
            except Exception as error:
                log.warning("The planner skips a step: %r", error)

    async def tick(self, now: Overview) -> None:
        if not (targets := self.targets):
            return
        previous, self._previous = self._previous or now, now
        sizes = await self._dashboard.sizes()
        current = {role: size.target for role, size in sizes.items()}
        planned = await self._notes.get("planned")
        if planned not in (None, current):
            # Someone has used the dashboard's API directly.
            await self._notes.put("held", True)
        if await self._notes.get("held"):
            self._streaks = {}
            return
        pools = {
            role: PoolLoad(
                size.target,
                size.ready,
                now.waiting(role),
                now.running(role),
                now.queued[role],
                now.idle(role),
            )
            for role, size in sizes.items()
        }
        first_token = _mean(previous.first_token, now.first_token)
        stalled = first_token is None and previous.queued.total() and now.queued.total()
        self._stalled_seconds = self._stalled_seconds + TICK_SECONDS if stalled and previous is not now else 0
        gap = _mean(previous.token_gap, now.token_gap)
        seen = Observation(pools, first_token, gap, self._stalled_seconds)
        wanted, self._streaks = plan(seen, self._streaks, targets)
        try:
            # Shrink first, so that the budget holds in between.
            for role in sorted(wanted, key=lambda role: wanted[role] - current[role]):
                if wanted[role] != current[role]:
                    await self._dashboard.scale(role, wanted[role])
                    log.info("Scaling %s from %d to %d, as planned", role, current[role], wanted[role])
                    current[role] = wanted[role]
        finally:
            await self._notes.put("planned", current)


def _mean(before: Total, after: Total) -> float | None:
    seconds, count = after.seconds - before.seconds, after.tokens - before.tokens
    return seconds / count if count > 0 and seconds >= 0 else None
