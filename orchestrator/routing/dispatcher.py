"""Sends requests to workers as they have room, and moves them when a decode worker fails or leaves."""

import asyncio
import itertools
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.config.errors import InvalidRequest
from orchestrator.routing.backend import Load, OutputStream, Overloaded, Unavailable
from orchestrator.routing.cache_epoch import CacheEpoch
from orchestrator.routing.connection import WorkerConnection
from orchestrator.routing.isolation import ISOLATE_AFTER, isolation_workers
from orchestrator.routing.metrics import MIGRATIONS, QUEUED, RETRIES, LastMetrics, merge_expositions, reporter
from orchestrator.routing.policy import Route, RoutingPolicy, WorkerPool
from orchestrator.routing.queue import Queue, Round
from orchestrator.routing.reports import FingerprintCheck, status_report
from orchestrator.routing.request import KeptPages, RoutedRequest
from orchestrator.routing.request_table import RequestTable
from orchestrator.routing.short_hashes import SLICE_TOKENS, hash_near_end, short_hashes, short_hashes_by_slice
from orchestrator.routing.speed import SpeedMonitor
from orchestrator.routing.states import BEFORE_OUTPUT, ON_WORKER, State
from orchestrator.routing.timeouts import Timeouts
from transfer.pages.pool import PageCounts
from transfer.rpc.tasks import Tasks
from workers.api.client import WorkerClient
from workers.api.request import Finish, Output, Request
from workers.api.status import WorkerStatus

_NO_SOURCE = "No prefill worker that matches the decode workers is ready, and they cannot compute a prompt."


class Dispatcher:
    """Implements `Backend`, on one event loop. `states.py` has the states that it takes a request through."""

    def __init__(
        self,
        *,
        max_requests: int,
        pools: Mapping[str, int],
        endpoint: str = "",
        timeouts: Timeouts | None = None,
        connect: Callable[[str], WorkerClient] = WorkerClient,
        policy: RoutingPolicy | None = None,
    ) -> None:
        """`pools` has the workers to expect in each role; `endpoint` is where this router listens."""
        self._max_requests = max_requests
        self._pools = Counter(pools)
        self._endpoint = endpoint
        self._endpoints = {endpoint}
        self._timeouts = timeouts or Timeouts()
        self._connect = connect
        self._policy = policy or RoutingPolicy()
        self._speeds = SpeedMonitor(self._timeouts.slow_worker)
        self._last_metrics = LastMetrics()
        self._epoch = CacheEpoch()
        self._fingerprints = FingerprintCheck(self._policy)
        self._tasks = Tasks()
        self._workers: dict[str, WorkerConnection] = {}
        self._requests = RequestTable()
        self._queue = Queue()
        self._bottleneck = "decode"
        self._to_move: dict[RoutedRequest, None] = {}
        """Those that run on a leaving worker."""
        # Unique among routers too, whatever ids the requests have.
        self._attempt_ids = map(f"{secrets.token_hex(4)}.{{}}".format, itertools.count())
        self._warm_at = math.inf
        for role in self._policy.pools:
            QUEUED.labels(role).set_function(partial(lambda role: self.queued()[role], role))

    async def follow(self, addresses: Mapping[str, str], endpoints: Collection[str] = ()) -> None:
        """Take the directory's word on the workers (id to address) and on the routers' endpoints."""
        self._endpoints = {self._endpoint, *endpoints}
        for worker_id in addresses.keys() - self._workers.keys():
            address = addresses[worker_id]
            self._workers[worker_id] = WorkerConnection(
                worker_id,
                self._connect(address),
                address,
                self._timeouts,
                self._policy,
                self._speeds,
                self._last_metrics,
                self._epoch,
                address_of=lambda id: self._workers[id].address,
                on_outputs=self._on_outputs,
                on_up=self._on_up,
                on_down=self._on_down,
                on_wrong=self._on_wrong,
            )
        # A scrape reaches any one of the routers on a port, so each must keep up with the counters itself.
        shares_port = sum(endpoint == self._endpoint for endpoint in endpoints) > 1
        for worker in self._workers.values():
            worker.routers = max(1, len(endpoints))
            worker.set_listed(worker.id in addresses)
            worker.polls_metrics = shares_port and self._reports(worker.id)
        self._fingerprints.warn_of_mismatches()
        for worker in [each for each in self._workers.values() if not each.listed and not each.assigned]:
            await self._workers.pop(worker.id).close()
        self._last_metrics.forget_departed(self._workers)

    def configure(self, max_requests: int, missed_polls: int, replacement_seconds: float) -> None:
        """Requests that it holds stay, with the deadlines that they have."""
        self._max_requests = max_requests
        self._timeouts = replace(self._timeouts, missed_polls=missed_polls, replacement=replacement_seconds)
        for worker in self._workers.values():
            worker.set_timeouts(self._timeouts)

    async def close(self) -> None:
        for routed in self._requests.in_state(*State):  # The queued ones before those that would make room.
            routed.close()
        await self.follow({})

    @property
    def ready(self) -> bool:
        return time.monotonic() >= self._warm_at and self._policy.can_serve

    @property
    def max_length(self) -> int:
        self._require_decoders()
        return self._policy.max_length

    @property
    def load(self) -> Load:
        pool = [each.status for each in self._policy.decode.members.values()]
        pages = sum((status.pages for status in pool), PageCounts())
        cache_use = 1 - (pages.free + pages.cached) / pages.total if pages.total else 0.0
        return Load(sum(each.running for each in pool), sum(each.waiting for each in pool), cache_use)

    def generate(self, requests: Sequence[Request]) -> list[OutputStream]:
        decoders = self._require_decoders().members.values()
        for features in {request.features for request in requests}:
            if not any(features <= each.status.features for each in decoders):
                if refused := features.intersection(*(each.status.refused_features for each in decoders)):
                    names = sorted(refused)
                    raise InvalidRequest(
                        f"This server's engine does not support {' or '.join(names)}. Leave that out.",
                        param=names[0],
                    )
                raise Unavailable(
                    f"No ready decode worker is new enough for {' and '.join(sorted(features))}. "
                    "Try again once the workers are upgraded, or leave that out."
                )
        if len(self._requests) + len(requests) > self._max_requests:
            raise Overloaded(f"The queue is full: this router holds {self._max_requests} requests at most.")
        batch = [RoutedRequest(each, on_caught_up=self._enqueue, on_close=self._close) for each in requests]
        for routed in batch:
            self._requests.add(routed)
        if sum(len(request.prompt) for request in requests) > SLICE_TOKENS:
            self._tasks.spawn(self._hash_in_slices(batch))
        else:
            for routed in batch:
                routed.hashes = short_hashes(routed.request.prompt, self._salt(routed))
                self._enqueue(routed)
        return list(batch)

    def queued(self) -> dict[str, int]:
        """How many requests wait for room in each pool. All count for the one that the first waits for."""
        return dict.fromkeys(self._policy.pools, 0) | {self._bottleneck: self._requests.count(State.QUEUED)}

    async def status(self) -> dict[str, Any]:
        return await status_report(self._workers.values(), self._speeds.slow) | {"queued": self.queued()}

    async def metrics(self) -> bytes:
        ours = [worker for worker in self._workers.values() if worker.status and self._reports(worker.id)]
        answers = await asyncio.gather(*(worker.ask(metrics=True) for worker in ours))
        texts = self._last_metrics.texts({each.id for each in answers if isinstance(each, WorkerStatus)})
        return merge_expositions(text for id, text in texts.items() if self._reports(id)).encode()

    def slow_workers(self) -> Mapping[str, str]:
        """Those that this router avoids, each with the reason."""
        return dict(self._speeds.slow)

    def _reports(self, worker_id: str) -> bool:
        return reporter(worker_id, self._endpoints) == self._endpoint

    def _require_decoders(self) -> WorkerPool:
        if self._policy.can_serve:
            return self._policy.decode
        if self._policy.decode.members:
            raise Unavailable(f"{_NO_SOURCE} Try again shortly.")
        raise Unavailable("No decode worker is ready. Try again shortly.")

    async def _hash_in_slices(self, batch: list[RoutedRequest]) -> None:
        """Other streams go on between the slices."""
        for routed in batch:
            hashes: list[tuple[int, int]] = []
            for more in short_hashes_by_slice(routed.request.prompt, self._salt(routed)):
                hashes += more
                await asyncio.sleep(0)
                if routed.state is State.CLOSED:
                    break
            else:
                routed.hashes = hashes
                self._enqueue(routed)

    def _salt(self, routed: RoutedRequest) -> bytes:
        return self._epoch.salt(routed.request.salt)

    def _enqueue(self, routed: RoutedRequest) -> None:
        if routed.state is State.HASHING:
            self._queue.join(routed, self._policy.uncached(routed.query))
        self._requests.advance(routed, State.QUEUED)
        self._dispatch_queued()

    def _dispatch_queued(self) -> None:
        """Call this whenever a request has come, or a worker may have more room."""
        round = Round()
        self._start_moves(round)
        for routed in round.order(self._requests.in_state(State.QUEUED)):
            if routed.awaits_poll or routed.awaited_source in self._policy.prefill.members:
                continue
            if routed.kept:
                self._go_on_from_kept(routed, routed.kept)
            elif (route := self._route(routed, round)) is None:
                if routed.needs_isolation and self._requests.count(State.ISOLATED):
                    routed.clear_deadline()  # It waits for another request, not for a worker to appear.
                self._set_deadline(routed)
            elif route.waits_for:
                routed.clear_deadline()
                round.note_wait(routed, route)
            else:
                self._start_attempt(routed, route)
        self._bottleneck = round.bottleneck or "decode"

    def _start_moves(self, round: Round) -> None:
        """A leaving worker stops each sequence for which another has a place. It goes on with the others."""
        for routed in list(self._to_move):
            route = None if routed.decode.candidate else self._route(routed, round, routed.decode)
            if route and route.waits_for:
                round.kept_free.add(route.waits_for)
                if not route.room_elsewhere:
                    return
                continue
            del self._to_move[routed]  # With nowhere to go, it is looked at again after the next poll.
            if route:
                self._requests.advance(routed, State.MOVING)
                routed.target = self._workers[route.decode]
                routed.target.assign(1)
                routed.decode.move(routed.attempt_id)

    def _go_on_from_kept(self, routed: RoutedRequest, kept: KeptPages) -> None:
        """It never waits here, since its worker is leaving with its pages."""
        if route := self._route(routed, Round(), kept.worker):
            self._start_attempt(routed, route)
        else:
            # Wherever it was to go has gone too, as in a shutdown.
            self._release_kept(routed)
            self._start_attempt(routed, Route(kept.worker.id, ()))

    def _route(
        self, routed: RoutedRequest, round: Round, leaving: WorkerConnection | None = None
    ) -> Route | None:
        query = replace(routed.query, waiting=round.waiting, kept_free=round.kept_free)
        decoders = self._policy.decode.members
        routed.pool_size = max(routed.pool_size, len(decoders))
        if routed.needs_isolation:
            taken = {other.decode.id for other in self._requests.in_state(State.ISOLATED)}
            query = replace(query, among=isolation_workers(decoders, routed.pool_size, taken))
        if leaving and leaving.status:
            request = routed.request
            length = min(len(request.prompt) + request.max_tokens, leaving.status.max_length)
            query = replace(query, length=length, tokens=0, is_move=True)
        return self._policy.route(query)

    def _start_attempt(self, routed: RoutedRequest, route: Route) -> None:
        query, ticket = routed.query, routed.ticket
        self._policy.note(route, query)
        ticket.decode, ticket.computed_on, ticket.tokens = route.decode, route.computed_on, route.tokens
        if not _needs_handoff(self._workers[route.decode]):  # There, a prefix is of no use to others.
            ticket.middle = hash_near_end(routed.hashes, query.tokens, route.tokens)
        ticket.leader = route.leader
        sources = [self._workers[id] for id in route.sources]
        if routed.kept:
            sources.insert(0, routed.kept.worker)
        routed.attempt_id = f"{routed.request.id}.{next(self._attempt_ids)}"
        routed.decode, routed.source = self._workers[route.decode], sources[0] if sources else None
        self._requests.advance(routed, State.ISOLATED if routed.needs_isolation else State.STARTING)
        routed.timeline.note_attempt(routed.decode.id, {source.address: source.id for source in sources})
        for worker in (routed.decode, *sources[:1]):
            worker.assign(1, ticket)
        remainder = replace(routed.remainder(), salt=self._salt(routed))
        routed.decode.start(remainder, [source.address for source in sources])

    def _end_attempt(self, routed: RoutedRequest, state: State, *, cancel: bool = False) -> None:
        self._requests.advance(routed, state)
        self._release_source(routed)
        self._to_move.pop(routed, None)
        routed.ticket.middle = routed.ticket.leader = None
        if routed.target:
            routed.target.assign(-1)
            routed.target = None
        routed.decode.assign(-1, routed.ticket)
        if cancel:
            routed.decode.cancel(routed.attempt_id)

    def _on_outputs(self, outputs: list[Output]) -> None:
        """The path of every token."""
        by_attempt, more_room = self._requests.by_attempt, False
        for output in outputs:
            routed = by_attempt.get(output.request_id)
            if routed is None:
                continue  # Its attempt was cancelled or replaced.
            if output.finish is not None:
                self._on_last_output(routed, output)
                more_room = True
                continue
            if routed.state in BEFORE_OUTPUT:
                routed.timeline.note_admission(output.admission)
                self._on_first_output(routed)
                more_room = True
            if not routed.deliver(output):
                self._end_attempt(routed, State.PAUSED, cancel=True)
                more_room = True
        if more_room:
            self._dispatch_queued()

    def _on_first_output(self, routed: RoutedRequest) -> None:
        self._requests.advance(routed, State.RUNNING)
        self._queue.leave(routed, served=True)
        routed.decode.note_output(routed.ticket)
        routed.ticket.middle = routed.ticket.leader = None
        routed.begun_on = routed.decode.status or routed.begun_on
        routed.computed_by.update(worker.id for worker in (routed.decode, routed.source) if worker)
        self._release_source(routed)
        if routed.kept:
            MIGRATIONS.inc()
            self._release_kept(routed)

    def _on_last_output(self, routed: RoutedRequest, output: Output) -> None:
        routed.timeline.note_admission(output.admission)
        if output.finish is Finish.DISCARD and routed.decode.id in routed.computed_by:
            self._end_attempt(routed, State.QUEUED)
            self._release_kept(routed)
            reason = (
                f"Worker {routed.decode.id} found damage in its cache, so discard this answer and ask again."
            )
            self._fail(routed, reason)
        elif output.finish in (Finish.ERROR, Finish.DISCARD):
            if routed.source and _needs_handoff(routed.decode):
                routed.awaited_source = routed.source.id
                routed.failed_sources.append(routed.source.id)
            self._retry(routed, output.error)
        elif output.finish is Finish.MOVED and _needs_handoff(routed.decode):
            # It hands no pages on, so the answer goes through a prefill worker again.
            self._end_attempt(routed, State.QUEUED, cancel=True)
            MIGRATIONS.inc()
        elif output.finish is Finish.MOVED:
            self._end_attempt(routed, State.QUEUED)
            routed.decode.assign(1)  # The connection must stay open, since its end would free the pages.
            routed.kept = KeptPages(routed.decode, routed.attempt_id)
            self._go_on_from_kept(routed, routed.kept)
        else:
            if routed.state in BEFORE_OUTPUT:
                self._on_first_output(routed)
            routed.deliver(output)
            self._end_attempt(routed, State.FINISHED)

    def _on_up(self, worker: WorkerConnection) -> None:
        if worker.assigned and not worker.candidate:
            running = self._requests.in_state(State.RUNNING)
            self._to_move.update((routed, None) for routed in running if routed.decode is worker)
        for routed in self._requests.in_state(State.QUEUED):
            routed.awaits_poll = False
            if routed.awaited_source == worker.id:
                routed.awaited_source = None
        now = time.monotonic()
        if now < self._warm_at:
            # A new router is not ready until its pools are, or the first prompts would skip the handoff.
            found = Counter({role: len(pool.members) for role, pool in self._policy.pools.items()})
            if found >= self._pools:
                self._warm_at = now
            elif found["decode"]:
                self._warm_at = min(self._warm_at, now + self._timeouts.warm_up)
        self._dispatch_queued()

    def _on_down(self, worker: WorkerConnection, reason: str) -> None:
        for routed in self._requests.in_state(*State):
            if routed.kept and routed.kept.worker is worker:
                self._release_kept(routed)
        for routed in [each for each in self._requests.by_attempt.values() if each.decode is worker]:
            self._retry(routed, reason)
        self._dispatch_queued()

    def _on_wrong(self, worker: WorkerConnection) -> None:
        """An answer that it had a part in cannot go on. An attempt with no token yet may hold its pages."""
        reason = f"Worker {worker.id} was found to compute wrongly, so discard this answer and ask again."
        for routed in self._requests.in_state(State.QUEUED, State.PAUSED, *sorted(ON_WORKER)):
            if worker.id in routed.computed_by:
                if routed.state in ON_WORKER:
                    self._end_attempt(routed, State.QUEUED, cancel=True)
                elif routed.state is State.PAUSED:
                    self._requests.advance(routed, State.QUEUED)
                self._release_kept(routed)
                self._fail(routed, reason)
            elif routed.state in BEFORE_OUTPUT:
                routed.timeline.note_retry(f"{worker.id} computed wrongly")
                self._end_attempt(routed, State.QUEUED, cancel=True)
        self._dispatch_queued()

    def _retry(self, routed: RoutedRequest, reason: str) -> None:
        routed.timeline.note_retry(f"{routed.decode.id} failed: {reason}", routed.decode.silent_seconds)
        self._end_attempt(routed, State.QUEUED)
        failed_on, worker_id = routed.failed_on, routed.decode.id
        failed_on.append(worker_id)
        routed.failures_in_a_row += 1
        if routed.failures_in_a_row > ISOLATE_AFTER or len(failed_on) > self._timeouts.retries:
            self._fail(
                routed, f"The request failed {len(failed_on)} times, last on worker {worker_id}: {reason}"
            )
            return
        RETRIES.inc()
        if routed.kept:
            self._go_on_from_kept(routed, routed.kept)
        elif all(other in failed_on for other in self._policy.decode.members):
            routed.awaits_poll = True
            self._set_deadline(routed)

    def _set_deadline(self, routed: RoutedRequest) -> None:
        if routed.deadline is None:
            loop = asyncio.get_running_loop()
            routed.deadline = loop.call_later(self._timeouts.replacement, self._on_deadline, routed)

    def _on_deadline(self, routed: RoutedRequest) -> None:
        if not routed.awaits_poll and self._route(routed, Round()):
            routed.clear_deadline()  # One has come, and it waits behind others for room there.
            return
        reason = f"No decode worker could take the request within {self._timeouts.replacement:g} seconds."
        found = [each.status for each in self._policy.decode.members.values()]
        if found and not self._policy.can_serve:
            reason += f" {_NO_SOURCE}"
        elif (
            found and (begun_on := routed.begun_on) and not any(each.can_continue(begun_on) for each in found)
        ):
            reason += " Those that are left differ in model or settings from the one that began the answer."
        elif found and (features := routed.request.features):
            reason += f" It needs one that is new enough for {' and '.join(sorted(features))}."
        self._fail(routed, reason)

    def _fail(self, routed: RoutedRequest, reason: str) -> None:
        self._requests.advance(routed, State.FINISHED)
        self._queue.leave(routed, served=False)
        routed.deliver(Output(routed.request.id, None, Finish.ERROR, error=reason))

    def _close(self, routed: RoutedRequest) -> None:
        if on_worker := routed.state in ON_WORKER:
            self._end_attempt(routed, State.CLOSED, cancel=True)
        else:
            self._requests.advance(routed, State.CLOSED)
        self._queue.leave(routed, served=False)
        self._release_kept(routed)
        if on_worker:
            self._dispatch_queued()

    def _release_source(self, routed: RoutedRequest) -> None:
        if routed.source is not None:
            routed.source.assign(-1, routed.ticket)
            routed.source = None

    def _release_kept(self, routed: RoutedRequest) -> None:
        if kept := routed.kept:
            routed.kept = None
            kept.worker.assign(-1)
            kept.worker.cancel(kept.attempt_id)


def _needs_handoff(worker: WorkerConnection) -> bool:
    return bool(worker.status and worker.status.needs_handoff)
