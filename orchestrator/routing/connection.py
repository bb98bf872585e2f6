"""A router's connection to one worker, and what it knows of that worker's health and load."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.routing.policy import Candidate, RoutingPolicy, takes_requests
from orchestrator.routing.timeouts import Timeouts
from workers.api.client import Session, WorkerClient, WorkerUnreachable
from workers.api.request import Output, Request
from workers.api.status import WorkerStatus

log = logging.getLogger(__name__)


class WorkerConnection:
    def __init__(
        self,
        worker_id: str,
        client: WorkerClient,
        address: str,
        timeouts: Timeouts,
        policy: RoutingPolicy,
        *,
        on_outputs: Callable[[list[Output]], None],
        on_up: Callable[["WorkerConnection"], None],
        on_down: Callable[["WorkerConnection", str], None],
    ) -> None:
        self.id = worker_id
        self.address = address
        self.status: WorkerStatus | None = None
        """None until the worker answers, and whenever it is out of reach."""
        self.listed = True
        """False once the worker has left the directory. It may still be finishing requests."""
        self.assigned = 0
        """This router's requests that are there now."""
        self._policy = policy
        self._foreign = 0
        self._missed = 0
        self._heard = False
        self._client = client
        self._session: Session | None = None
        self._timeouts = timeouts
        self._on_outputs, self._on_up, self._on_down = on_outputs, on_up, on_down
        self._poller = asyncio.create_task(self._keep_polling())

    @property
    def candidate(self) -> Candidate | None:
        if self.status is None or not self.listed or not takes_requests(self.status):
            return None
        return Candidate(self.status, self.assigned + self._foreign, late=self._missed > 0)

    def assign(self, change: int) -> None:
        self.assigned += change
        self._update_policy()

    def set_listed(self, listed: bool) -> None:
        if listed != self.listed:
            self.listed = listed
            self._update_policy()

    def start(self, request: Request, sources: Sequence[str]) -> None:
        if self._session is None:
            self._session = self._client.session(self._hear, self._drop)
        self._session.start(request, sources)

    def cancel(self, attempt_id: str) -> None:
        if self._session is not None:
            self._session.cancel(attempt_id)

    def move(self, attempt_id: str) -> None:
        if self._session is not None:
            self._session.move(attempt_id)

    async def ask(self, *, metrics: bool = False) -> WorkerStatus | None:
        """The worker's status at this moment, or None if it does not answer."""
        try:
            return await self._ask(metrics)
        except (WorkerUnreachable, TimeoutError):
            return None

    async def close(self) -> None:
        self._poller.cancel()
        self._policy.forget(self.id)
        self._end_session()
        await self._client.close()

    async def _ask(self, metrics: bool) -> WorkerStatus:
        async with asyncio.timeout(self._timeouts.poll_timeout):
            status = await self._client.status(metrics=metrics)
        if status.id != self.id:
            raise WorkerUnreachable(f"another worker now listens at {self.address}")
        if self.listed:
            self._policy.hear(status)
        return replace(status, cache=None) if status.cache else status

    async def _keep_polling(self) -> None:
        while True:
            await self._poll()
            await asyncio.sleep(self._timeouts.poll_period)

    async def _poll(self) -> None:
        assigned, self._heard = self.assigned, False
        try:
            status = await self._ask(metrics=False)
        except TimeoutError:
            # A worker that still sends tokens is only busy, as after taking over another's requests.
            self._missed = 1 if self._heard else self._missed + 1
            self._update_policy()
            if self._missed >= self._timeouts.missed_polls:
                self._drop("it stopped answering")
        except WorkerUnreachable as error:
            self._drop(str(error))
        else:
            self._missed = 0
            if not status.healthy:
                self._drop("it reports that it is unhealthy")
                return
            self.status = status
            self._foreign = max(0, status.running + status.waiting - max(assigned, self.assigned))
            self._update_policy()
            self._on_up(self)

    def _hear(self, outputs: list[Output]) -> None:
        self._heard = True
        self._on_outputs(outputs)

    def _drop(self, reason: str) -> None:
        if self.assigned and self.status is not None:
            log.warning("Lost worker %s at %s, which had requests: %s", self.id, self.address, reason)
        self.status = None
        self._update_policy()
        self._end_session()
        self._on_down(self, reason)

    def _update_policy(self) -> None:
        self._policy.update(self.id, self.candidate)

    def _end_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
