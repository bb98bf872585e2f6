"""Asks every worker, over connections of its own so that requests never wait behind an operator."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from orchestrator.operations.overview import Overview, summarise
from orchestrator.operations.samples import Samples
from orchestrator.routing.metrics import LastMetrics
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


class Inspector:
    def __init__(
        self,
        credentials: Credentials,
        routers: Callable[[], Awaitable[bytes]],
        slow: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`routers` gives all routers' metrics; `slow`, the workers that this router avoids, and why."""
        self.workers: Mapping[str, str] = {}
        """The address of each worker, by id."""
        self._credentials = credentials
        self._routers = routers
        self._slow = slow
        self._last_metrics = LastMetrics()
        self._examining = asyncio.Lock()

    async def overview(self) -> Overview:
        answers = await self._ask_all(self.workers)
        metrics = [(await self._routers()).decode(), *self._last_metrics.texts(self.workers).values()]
        return await asyncio.to_thread(summarise, answers, metrics, self._slow())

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
        """Whether a router has seen one since its start. It has probably been replaced by now."""
        return Samples((await self._routers()).decode()).total("baton_wrong_workers_total") > 0

    async def _ask_all(self, workers: Mapping[str, str]) -> list[WorkerStatus | Unready]:
        async def ask(id: str, address: str) -> WorkerStatus | Unready:
            client = WorkerClient(address, self._credentials)
            try:
                answer = await ask_status(id, client, _STATUS_SECONDS, metrics=True)
                if isinstance(answer, WorkerStatus):
                    self._last_metrics.note(id, answer.metrics)
                return answer
            finally:
                await client.close()

        self._last_metrics.forget_departed(workers)
        return await asyncio.gather(*(ask(id, address) for id, address in workers.items()))
