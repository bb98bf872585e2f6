"""Sends requests to workers, and moves them when a decode worker fails or leaves."""

import asyncio
import itertools
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from orchestrator.routing.backend import OutputStream, Overloaded, Unavailable
from orchestrator.routing.flight import Attempt, Flight
from orchestrator.routing.link import Link, Timeouts
from orchestrator.routing.marks import SLICE_TOKENS, mark_slices, marks_of
from orchestrator.routing.metrics import MIGRATIONS, RETRIES, merge_expositions, reporter
from orchestrator.routing.policy import Fleet, Pool, Route
from orchestrator.routing.suspicion import SUSPECT, courts, max_sources
from transfer.rpc.tasks import Tasks
from workers.api.client import WorkerClient
from workers.api.request import Finish, Output, Request


class Dispatcher:
    """Implements `Backend`, on one event loop. A flight is hashing, on a worker, parked, paused or ended."""

    def __init__(
        self,
        *,
        max_requests: int,
        pools: Mapping[str, int],
        endpoint: str = "",
        timeouts: Timeouts | None = None,
        connect: Callable[[str], WorkerClient] = WorkerClient,
        fleet: Fleet | None = None,
    ) -> None:
        """`pools` has the workers to expect in each role; `endpoint` is where this router listens."""
        self._max_requests = max_requests
        self._pools = Counter(pools)
        self._endpoint = endpoint
        self._endpoints = {endpoint}
        self._timeouts = timeouts or Timeouts()
        self._connect = connect
        self._fleet = fleet or Fleet()
        self._tasks = Tasks()
        self._links: dict[str, Link] = {}
        self._flights: dict[Flight, Attempt | None] = {}
        self._attempts: dict[str, Attempt] = {}
        self._parked: dict[Flight, asyncio.TimerHandle] = {}
        self._left_behind: dict[Flight, Attempt] = {}
        """The attempt whose pages a leaving worker keeps, until the flight has its next token."""
        self._trials: dict[str, Attempt] = {}
        """By decode worker: the attempt of a suspect, until its first output."""
        # Unique among routers too, whatever ids the requests have.
        self._attempt_ids = map(f"{secrets.token_hex(4)}.{{}}".format, itertools.count())
        self._warm_at = math.inf

    async def follow(self, workers: Mapping[str, str], endpoints: Collection[str] = ()) -> None:
        """Take the directory's word on the workers (id to address) and on the routers' endpoints."""
        self._endpoints = {self._endpoint, *endpoints}
        for worker_id in workers.keys() - self._links.keys():
            address = workers[worker_id]
            self._links[worker_id] = Link(
                worker_id,
                self._connect(address),
                address,
                self._timeouts,
                self._fleet,
                on_outputs=self._on_outputs,
                on_up=self._on_up,
                on_down=self._on_down,
            )
        for link in self._links.values():
            link.set_listed(link.id in workers)
        for link in [link for link in self._links.values() if not link.listed and not link.assigned]:
            await self._links.pop(link.id).close()

    async def close(self) -> None:
        for flight in list(self._flights):
            flight.close()
        await self.follow({})

    @property
    def ready(self) -> bool:
        return time.monotonic() >= self._warm_at and bool(self._fleet.decode.members)

    @property
    def max_length(self) -> int:
        return min(self._require_decoders().max_lengths)

    def generate(self, requests: Sequence[Request]) -> list[OutputStream]:
        self._require_decoders()
        if len(self._flights) + len(requests) > self._max_requests:
            raise Overloaded(f"The queue is full: this router holds {self._max_requests} requests at most.")
        flights = [Flight(request, on_caught_up=self._place, on_close=self._forget) for request in requests]
        self._flights.update(dict.fromkeys(flights))
        if sum(len(request.prompt) for request in requests) > SLICE_TOKENS:
            self._tasks.spawn(self._hash_and_place(flights))
        else:
            for flight in flights:
                flight.marks = marks_of(flight.request.prompt, flight.request.salt)
                self._place(flight)
        return list(flights)

    async def status(self) -> dict[str, Any]:
        links = [link for link in self._links.values() if link.candidate]
        answers = await asyncio.gather(*(link.ask() for link in links))
        found = sorted(filter(None, answers), key=lambda status: (status.role != "prefill", status.id))
        keys = ("id", "role", "pid", "running", "waiting", "pages")
        rows = [asdict(status) for status in found if not status.draining]
        return {"workers": [{key: row[key] for key in keys} for row in rows]}

    async def metrics(self) -> bytes:
        ours = [link for link in self._links.values() if reporter(link.id, self._endpoints) == self._endpoint]
        answers = await asyncio.gather(*(link.ask(metrics=True) for link in ours if link.status))
        return merge_expositions(status.metrics for status in answers if status).encode()

    def _require_decoders(self) -> Pool:
        if self._fleet.decode.members:
            return self._fleet.decode
        raise Unavailable("No decode worker is ready. Try again shortly.")

    async def _hash_and_place(self, flights: list[Flight]) -> None:
        """Other streams go on between the slices."""
        for flight in flights:
            marks: list[tuple[int, int]] = []
            for more in mark_slices(flight.request.prompt, flight.request.salt):
                marks += more
                await asyncio.sleep(0)
                if flight not in self._flights:
                    break
            else:
                flight.marks = marks
                self._place(flight)

    def _place(self, flight: Flight) -> None:
        suspect, left = flight.strikes >= SUSPECT, self._left_behind.get(flight)
        chosen = self._route(flight, left.decode if left else None)
        if chosen is None and left:
            # Wherever it was to go has gone too, as in a shutdown.
            chosen = Route(left.decode.id, ())
            self._let_go(flight)
            left = None
        if chosen is None:
            if suspect and self._trials:
                self._unpark(flight)  # Its turn will come, so this wait does not count.
            self._park(flight)
            return
        self._unpark(flight)
        self._fleet.note(chosen, flight.need)
        sources = [self._links[worker_id] for worker_id in chosen.sources[: max_sources(flight.strikes)]]
        if left:
            sources.insert(0, left.decode)
        attempt_id = f"{flight.request.id}.{next(self._attempt_ids)}"
        attempt = Attempt(attempt_id, flight, self._links[chosen.decode], sources[0] if sources else None)
        self._flights[flight] = self._attempts[attempt_id] = attempt
        if suspect:
            self._trials[chosen.decode] = attempt
        for link in (attempt.decode, *sources[:1]):
            link.assign(1)
        request = flight.attempt(attempt_id, moved=left is not None)
        attempt.decode.start(request, [source.address for source in sources])

    def _route(self, flight: Flight, leaving: Link | None) -> Route | None:
        need, decoders = flight.need, self._fleet.decode.members
        flight.pool_size = max(flight.pool_size, len(decoders))
        if flight.strikes >= SUSPECT:
            need = replace(need, among=courts(decoders, flight.pool_size, self._trials))
        if leaving and leaving.status:
            request = flight.request
            length = min(len(request.prompt) + request.max_tokens, leaving.status.max_length)
            need = replace(need, length=length)
        return self._fleet.route(need)

    def _move_off(self, link: Link) -> None:
        """Ask a leaving worker to stop each sequence that has somewhere to go. It finishes the others."""
        for attempt in self._attempts.values():
            movable = attempt.decode is link and attempt.answered and not attempt.moving
            if movable and self._route(attempt.flight, link):
                attempt.moving = True
                link.move(attempt.id)

    def _on_moved(self, attempt: Attempt) -> None:
        self._end(attempt, cancel=False)
        attempt.decode.assign(1)  # The link must stay open, since its end would free the pages.
        self._left_behind[attempt.flight] = attempt
        self._place(attempt.flight)

    def _let_go(self, flight: Flight) -> None:
        if left := self._left_behind.pop(flight, None):
            left.decode.assign(-1)
            left.decode.cancel(left.id)

    def _on_first_output(self, attempt: Attempt) -> None:
        attempt.answered = True
        if status := attempt.decode.status:
            attempt.flight.fingerprint = status.fingerprint
        self._release_source(attempt)
        if attempt.flight in self._left_behind:
            MIGRATIONS.inc()
            self._let_go(attempt.flight)

    def _on_outputs(self, outputs: list[Output]) -> None:
        """The path of every token."""
        for output in outputs:
            attempt = self._attempts.get(output.request_id)
            if attempt is None:
                continue  # Its attempt was cancelled or replaced.
            if output.finish is Finish.ERROR:
                self._retry(attempt, output.error)
            elif output.finish is Finish.MOVED:
                self._on_moved(attempt)
            else:
                if not attempt.answered:
                    self._on_first_output(attempt)
                if not attempt.flight.deliver(output):
                    self._end(attempt, cancel=output.finish is None)
            if self._trials and self._end_trial(attempt):
                self._place_parked()

    def _on_up(self, link: Link) -> None:
        if link.assigned and not link.candidate:
            self._move_off(link)
        now = time.monotonic()
        if now < self._warm_at:
            # A new router is not ready until its pools are, or the first prompts would skip the handoff.
            found = Counter({role: len(pool.members) for role, pool in self._fleet.pools.items()})
            if found >= self._pools:
                self._warm_at = now
            elif found["decode"]:
                self._warm_at = min(self._warm_at, now + self._timeouts.warm_up)
        self._place_parked()

    def _place_parked(self) -> None:
        for flight in list(self._parked):
            self._place(flight)

    def _on_down(self, link: Link, reason: str) -> None:
        for flight in [flight for flight, left in self._left_behind.items() if left.decode is link]:
            self._let_go(flight)
        for attempt in [attempt for attempt in self._attempts.values() if attempt.decode is link]:
            self._retry(attempt, reason)

    def _retry(self, attempt: Attempt, reason: str) -> None:
        self._end(attempt, cancel=False)
        flight, link = attempt.flight, attempt.decode
        flight.failed_on.append(link.id)
        flight.strikes += 1
        if flight.strikes > SUSPECT or len(flight.failed_on) > self._timeouts.retries:
            flight.fail(
                f"The request failed {len(flight.failed_on)} times, last on worker {link.id}: {reason}"
            )
            return
        RETRIES.inc()
        untried = any(worker not in flight.failed_on for worker in self._fleet.decode.members)
        if untried or flight in self._left_behind:
            self._place(flight)
        else:
            self._park(flight)  # Until a probe shows that one of them is still fit.

    def _end(self, attempt: Attempt, *, cancel: bool) -> None:
        del self._attempts[attempt.id]
        self._flights[attempt.flight] = None
        self._release_source(attempt)
        self._end_trial(attempt)
        attempt.decode.assign(-1)
        if cancel:
            attempt.decode.cancel(attempt.id)

    def _end_trial(self, attempt: Attempt) -> bool:
        """Returns whether the attempt was one."""
        if on_trial := self._trials.get(attempt.decode.id) is attempt:
            del self._trials[attempt.decode.id]
        return on_trial

    def _release_source(self, attempt: Attempt) -> None:
        if attempt.source is not None:
            attempt.source.assign(-1)
            attempt.source = None

    def _park(self, flight: Flight) -> None:
        if flight not in self._parked:
            loop = asyncio.get_running_loop()
            self._parked[flight] = loop.call_later(self._timeouts.replacement, self._give_up, flight)

    def _unpark(self, flight: Flight) -> None:
        if timer := self._parked.pop(flight, None):
            timer.cancel()

    def _give_up(self, flight: Flight) -> None:
        self._unpark(flight)
        reason = f"No decode worker could take the request within {self._timeouts.replacement:g} seconds."
        found = {each.status.fingerprint for each in self._fleet.decode.members.values()}
        if found and flight.fingerprint not in (None, *found):
            reason += " Those that are left differ in model or settings from the one that began the answer."
        flight.fail(reason)

    def _forget(self, flight: Flight) -> None:
        self._unpark(flight)
        if attempt := self._flights.get(flight):
            self._end(attempt, cancel=True)
        self._let_go(flight)
        self._flights.pop(flight, None)
