"""Asks every worker, over connections of its own so that requests never wait behind an operator."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from orchestrator.operations.overview import Overview, summarise
from transfer.rpc.credentials import Credentials
from workers.api.checkup_client import ask_for_checkup
from workers.api.client import WorkerClient, WorkerUnreachable
from workers.api.status import WorkerStatus

_STATUS_SECONDS = 3.0


class Inspector:
    def __init__(self, credentials: Credentials, routers: Callable[[], Awaitable[bytes]]) -> None:
        """`routers` gives the routers' own metrics."""
        self.workers: Mapping[str, str] = {}
        """The address of each worker, by id."""
        self._credentials = credentials
        self._routers = routers
        self._examining = asyncio.Lock()

    async def overview(self) -> Overview:
        statuses = await self._statuses(self.workers)
        return await asyncio.to_thread(summarise, statuses, (await self._routers()).decode())

    async def examine(self) -> list[dict[str, Any]]:
        """Each worker's checkup. One at a time, or the pairs would slow each other down."""
        async with self._examining:
            workers = self.workers
            statuses = await self._statuses(workers)
            decoders = {status.id for status in statuses if status.role == "decode"}
            sources = {status.id: workers[status.id] for status in statuses if status.role == "prefill"}
            reports = []
            for id, address in sorted(workers.items()):
                try:
                    report = await ask_for_checkup(
                        address, self._credentials, sources if id in decoders else {}
                    )
                except WorkerUnreachable as error:
                    report = {"error": str(error)}
                reports.append({"id": id, **report})
            return reports

    async def _statuses(self, workers: Mapping[str, str]) -> list[WorkerStatus]:
        async def ask(address: str) -> WorkerStatus | None:
            client = WorkerClient(address, self._credentials)
            try:
                return await asyncio.wait_for(client.status(metrics=True), _STATUS_SECONDS)
            except (WorkerUnreachable, TimeoutError):
                return None
            finally:
                await client.close()

        return [status for status in await asyncio.gather(*map(ask, workers.values())) if status]
