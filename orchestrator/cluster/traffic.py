"""The traffic of all routers, on every host. Each leaves its figures on Ray's head, and reads the others'."""

import asyncio
import json
import logging
import time
from collections.abc import Collection, Iterable
from typing import Protocol

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from orchestrator.routing.metrics import LastMetrics

log = logging.getLogger(__name__)

EXCHANGE_SECONDS = 1.0
SILENT_EXCHANGES = 5
"""A router that has left nothing new for so many has hung or died, and its queue no longer counts."""
_SHARED = (
    "baton_time_to_first_token_seconds_sum",
    "baton_time_to_first_token_seconds_count",
    "baton_time_between_tokens_seconds_sum",
    "baton_time_between_tokens_seconds_count",
    "baton_requests_queued",
    "baton_wrong_workers_total",
)


class Store(Protocol):
    """Each call blocks."""

    def get(self, key: str) -> str | None: ...

    def put(self, key: str, value: str) -> None: ...

    def delete(self, key: str) -> None: ...

    def keys(self, prefix: str = "") -> Iterable[str]: ...


class Traffic:
    def __init__(self, router: str, store: Store, registry: CollectorRegistry = REGISTRY) -> None:
        self.routers: Collection[str] = ()
        """Those that are alive, as far as the directory has told."""
        self._router = router
        self._store = store
        self._registry = registry.restricted_registry(_SHARED)
        self._others = LastMetrics()
        self._heard: dict[str, tuple[float, int]] = {}
        """For each other router, the time on its last figures, and for how many exchanges that has stood."""

    async def metrics(self) -> bytes:
        """Prometheus text, with a sample from each router. It never waits for the head."""
        heard = {router for router, (_, silent) in self._heard.items() if silent < SILENT_EXCHANGES}
        return generate_latest(self._registry) + "".join(self._others.texts(heard).values()).encode()

    async def run(self) -> None:
        while True:
            try:
                await self.exchange()
            except Exception as error:
                log.warning("Cannot exchange figures with the other routers: %r", error)
            await asyncio.sleep(EXCHANGE_SECONDS)

    async def exchange(self) -> None:
        ours = json.dumps([time.time(), generate_latest(self._registry).decode()])
        found, heard = await asyncio.to_thread(self._swap, ours, set(self.routers)), {}
        for router, entry in found.items():
            stamp, text = json.loads(entry)
            last, silent = self._heard.get(router, (None, 0))
            heard[router] = stamp, silent + 1 if stamp == last else 0
            self._others.note(router, text)
        self._heard = heard
        self._others.forget_departed(heard)

    def _swap(self, ours: str, alive: set[str]) -> dict[str, str]:
        self._store.put(self._router, ours)
        # One that has only just started loses nothing by this, since it leaves its totals again.
        for router in set(self._store.keys()) - alive - {self._router} if alive else ():
            self._store.delete(router)
        return {router: entry for router in alive - {self._router} if (entry := self._store.get(router))}
