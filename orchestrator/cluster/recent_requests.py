"""Lets any router list the slow and failed requests of all. Each leaves its own on Ray's head.

They stay there when it dies, since that is when they are wanted.
"""

import asyncio
import logging

from orchestrator.api.records.recent import RecentRequests, load_recent
from orchestrator.api.records.record import RequestRecord
from orchestrator.cluster.ray_internals import KeyValueStore

log = logging.getLogger(__name__)

EXCHANGE_SECONDS = 2.0


class RecentRequestsExchange:
    def __init__(self, router: str, store: KeyValueStore, recent: RecentRequests) -> None:
        self._router, self._store, self._recent = router, store, recent
        self._left = 0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(EXCHANGE_SECONDS)
            try:
                await self.exchange()
            except Exception as error:
                log.warning("Cannot exchange recent requests with the other routers: %r", error)

    async def exchange(self) -> None:
        count = self._recent.count
        ours = self._recent.dump() if count != self._left else None
        self._recent.others = await asyncio.to_thread(self._swap, ours)
        self._left = count

    def _swap(self, ours: str | None) -> list[RequestRecord]:
        if ours:
            self._store.put(self._router, ours)
        others = []
        for router in set(self._store.keys()) - {self._router}:
            if records := load_recent(self._store.get(router) or "[]"):
                others += records
            else:
                self._store.delete(router)
        return others
