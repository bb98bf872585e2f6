"""A router's connection to one worker, and what it knows of that worker's health and load."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.routing.cache_epoch import CacheEpoch
from orchestrator.routing.introductions import POLLS_AN_INTRODUCTION, introduction
from orchestrator.routing.metrics import WRONG_WORKERS, LastMetrics
from orchestrator.routing.policy import RoutingPolicy
from orchestrator.routing.readiness import Unready, WorkerState, ask_status, leaving, unready
from orchestrator.routing.room import Candidate, Ticket, places_for_router
from orchestrator.routing.speed import SpeedMonitor
from orchestrator.routing.timeouts import Timeouts
from workers.api.client import Session, WorkerClient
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
        speeds: SpeedMonitor,
        last_metrics: LastMetrics,
        epoch: CacheEpoch,
        *,
        address_of: Callable[[str], str],
        on_outputs: Callable[[list[Output]], None],
        on_up: Callable[["WorkerConnection"], None],
        on_down: Callable[["WorkerConnection", str], None],
        on_wrong: Callable[["WorkerConnection"], None],
    ) -> None:
        self.id = worker_id
        self.address = address
        self.status: WorkerStatus | None = None
        """None until the worker answers, and whenever it is out of reach or unhealthy."""
        self.listed = True
        """False once the worker has left the directory. It may still be finishing requests."""
        self.assigned = 0
        """This router's requests that are there now."""
        self.polls_metrics = False
        self.routers = 1
        """How many share the worker."""
        self._tickets: dict[Ticket, None] = {}
        self._foreign_prompts = 0, 0
        self._policy, self._speeds, self._last_metrics = policy, speeds, last_metrics
        self._last_failure = Unready(worker_id, WorkerState.STARTING, "it has not answered yet")
        self._foreign = 0
        self._missed = 0
        self._heard = self._wrong = False
        self._answers = 0
        self._address_of, self._epoch, self._on_wrong = address_of, epoch, on_wrong
        self._client = client
        self._session: Session | None = None
        self._timeouts = timeouts
        self._on_outputs, self._on_up, self._on_down = on_outputs, on_up, on_down
        self._poller = asyncio.create_task(self._keep_polling())

    @property
    def candidate(self) -> Candidate | None:
        if self.status is None or not self.listed or self.status.draining:
            return None
        places = places_for_router(self.status, self.routers, self._foreign)
        return Candidate(
            self.status,
            self.assigned + self._foreign,
            late=self._missed > 0,
            slow=self.id in self._speeds.slow,
            tickets=tuple(self._tickets),
            places=None if places is None else places - (self.assigned - len(self._tickets)),
            foreign_prompts=self._foreign_prompts,
        )

    @property
    def silent_seconds(self) -> float:
        return self._missed * self._timeouts.poll_timeout

    def assign(self, change: int, ticket: Ticket | None = None) -> None:
        """With a request's ticket, it counts as starting there, until `note_output` or until it leaves."""
        self.assigned += change
        if ticket and change > 0:
            self._tickets[ticket] = None
        elif ticket:
            self._tickets.pop(ticket, None)
        self._update_policy()

    def note_output(self, ticket: Ticket) -> None:
        del self._tickets[ticket]
        self._update_policy()

    def set_listed(self, listed: bool) -> None:
        if listed != self.listed:
            self.listed = listed
            self._update_policy()

    def start(self, request: Request, sources: Sequence[str]) -> None:
        if self._session is None:
            self._session = self._client.session(self._hear, self._on_session_end)
        self._session.start(request, sources)

    def cancel(self, attempt_id: str) -> None:
        if self._session is not None:
            self._session.cancel(attempt_id)

    def move(self, attempt_id: str) -> None:
        if self._session is not None:
            self._session.move(attempt_id)

    async def ask(self, *, metrics: bool = False) -> WorkerStatus | Unready:
        """The worker's status at this moment, or why it gives none."""
        answer = await ask_status(self.id, self._client, self._timeouts.poll_timeout, metrics=metrics)
        if isinstance(answer, Unready):
            return answer
        if self.listed:
            self._policy.hear(answer)
        if metrics:
            self._last_metrics.note(self.id, answer.metrics)
        return replace(answer, cache=None, tier_events={}, metrics="")

    async def ask_if_ready(self) -> WorkerStatus | Unready:
        """Does not wait for a worker that is known not to be."""
        if self.status is None:
            return self._last_failure
        return await self.ask() if self.listed else leaving(self.id)

    def set_timeouts(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts

    async def close(self) -> None:
        self._poller.cancel()
        self._policy.forget(self.id)
        self._speeds.forget(self.id)
        self._end_session()
        await self._client.close()

    async def _keep_polling(self) -> None:
        while True:
            await self._poll()
            await asyncio.sleep(self._timeouts.poll_period)

    async def _poll(self) -> None:
        assigned, owed, self._heard = self.assigned, self._own_tokens(), False
        answer = await self.ask(metrics=self.polls_metrics)
        if isinstance(answer, Unready):
            self._on_no_answer(answer)
            return
        self._missed = 0
        self._epoch.hear(answer.cache_epoch)
        if answer.wrong and not self._wrong:
            self._hear_wrong(answer.health_problem)
        if (problem := unready(answer)) and problem.state is WorkerState.UNHEALTHY:
            self._drop(problem)
            return
        self.status = answer
        self._foreign = max(0, answer.running + answer.waiting - max(assigned, self.assigned))
        self._foreign_prompts = self._foreign, max(0, answer.owed_tokens - max(owed, self._own_tokens()))
        self._speeds.observe(answer, asyncio.get_running_loop().time())
        self._update_policy()
        self._on_up(self)
        if (answer.first_answers or answer.needs_handoff) and self.candidate:
            self._introduce(answer)

    def _own_tokens(self) -> int:
        return sum(ticket.tokens for ticket in self._tickets if ticket.computed_on == self.id)

    def _introduce(self, status: WorkerStatus) -> None:
        self._answers += 1
        if not self._answers % POLLS_AN_INTRODUCTION or status.cache_epoch < self._epoch.number:
            self._client.introduce(introduction(status, self._policy, self._address_of, self._epoch.number))

    def _hear_wrong(self, problem: str) -> None:
        log.warning("Worker %s at %s is out of service, since %s", self.id, self.address, problem)
        WRONG_WORKERS.inc()
        self._wrong, self.status = True, None
        self._update_policy()
        self._epoch.advance()
        self._on_wrong(self)

    def _on_no_answer(self, failure: Unready) -> None:
        if failure.state is WorkerState.UNRESPONSIVE:
            # A worker that still sends tokens is only busy, as after taking over another's requests.
            self._missed = 1 if self._heard else self._missed + 1
            self._update_policy()
            if self._missed < self._timeouts.missed_polls:
                return
        self._drop(failure)

    def _hear(self, outputs: list[Output]) -> None:
        self._heard = True
        self._on_outputs(outputs)

    def _on_session_end(self, reason: str) -> None:
        self._drop(Unready(self.id, WorkerState.UNREACHABLE, reason))

    def _drop(self, failure: Unready) -> None:
        if self.assigned and self.status is not None:
            log.warning("Lost worker %s at %s, which had requests: %s", self.id, self.address, failure.reason)
        self.status, self._last_failure = None, failure
        self._update_policy()
        self._end_session()
        self._on_down(self, failure.reason)

    def _update_policy(self) -> None:
        self._policy.update(self.id, self.candidate)

    def _end_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
