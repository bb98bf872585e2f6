"""Asks every worker, over connections of its own so that requests never wait behind an operator."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from orchestrator.operations.overview import Overview, summarise
from orchestrator.operations.reports import Reading
from orchestrator.operations.samples import Samples
from orchestrator.routing.readiness import Unready, ask_status
from transfer.rpc.credentials import Credentials
from workers.api.checkup_client import ask_for_checkup
from workers.api.client import WorkerClient, WorkerUnreachable
from workers.api.status import WorkerStatus

_STATUS_SECONDS = 3.0


def _health(status: WorkerStatus) -> dict[str, Any]:
    samples, name = Samples(status.metrics), "baton_probes_total"
    failed = {
        check: int(sum(samples.total(name, check=check, outcome=each) for each in ("different", "broken")))
        for check in samples.totals_by("check", name)
    }
    return {"health_problem": status.health_problem, "failed_probes": failed}


async def _no_reports() -> Reading:
    return Reading()


class Inspector:
    def __init__(
        self,
        credentials: Credentials,
        read: Callable[[], Awaitable[Reading]] = _no_reports,
        slow: Callable[[], Mapping[str, str]] = dict,
        ready: Callable[[], bool] = lambda: True,
    ) -> None:
        """`slow` gives the workers that this router avoids, and why; `ready`, whether it can serve."""
        self.workers: Mapping[str, str] = {}
        """The address of each worker, by id."""
        self.routers: Collection[str] = ()
        self._credentials = credentials
        self._read = read
        self._slow = slow
        self._ready = ready
        self._examining = asyncio.Lock()

    async def overview(self) -> Overview:
        answers, reading = await asyncio.gather(self._ask_all(self.workers), self._read())
        return await asyncio.to_thread(summarise, answers, reading, self._slow(), self.routers, self._ready())

    async def examine(self) -> list[dict[str, Any]]:
        """Each worker's checkup. One at a time, or the pairs would slow each other down."""
        async with self._examining:
            workers, slow = self.workers, self._slow()
            answers = await self._ask_all(workers)
            statuses = [answer for answer in answers if isinstance(answer, WorkerStatus)]
            decoders = {status.id for status in statuses if status.role == "decode"}
            sources = {status.id: workers[status.id] for status in statuses if status.role == "prefill"}
            health = {status.id: _health(status) for status in statuses}
            reports = []
            for id, address in sorted(workers.items()):
                try:
                    report = await ask_for_checkup(
                        address, self._credentials, sources if id in decoders else {}
                    )
                except WorkerUnreachable as error:
                    report = {"error": str(error)}
                reports.append({"id": id, "slow": slow.get(id), **health.get(id, {}), **report})
            return reports

    async def saw_wrong_workers(self) -> bool:
        """Whether a router has seen one since the server's start. It has probably been replaced by now."""
        return (await self._read()).totals()["wrong_workers"] > 0

    async def _ask_all(self, workers: Mapping[str, str]) -> list[WorkerStatus | Unready]:
        async def ask(id: str, address: str) -> WorkerStatus | Unready:
            client = WorkerClient(address, self._credentials)
            try:
                return await ask_status(id, client, _STATUS_SECONDS, metrics=True)
            finally:
                await client.close()

        return await asyncio.gather(*(ask(id, address) for id, address in workers.items()))
