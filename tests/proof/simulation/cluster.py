"""One schedule: the real router, some workers and some clients, under the faults that a seed picks."""

import asyncio
import gc
import logging
import re
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from prometheus_client import CollectorRegistry

from orchestrator.routing.backend import Overloaded, Unavailable
from orchestrator.routing.dispatcher import Dispatcher
from orchestrator.routing.states import State
from orchestrator.routing.timeouts import Timeouts
from tests.proof.guards import Machines
from tests.proof.simulation.chance import DELAY, RATES, Chance
from tests.proof.simulation.engine import MAX_LENGTH, MODELS, EngineCrash, next_token
from tests.proof.simulation.loop import Loop, Process
from tests.proof.simulation.network import Network
from tests.proof.simulation.workers import SimulatedWorker
from tests.proof.violation import Invariant, Violation
from transfer.handoff.metrics import COMMITTED, QUARANTINE, TransferMetrics
from transfer.protocol.messages import Cause
from workers.api.client import WorkerClient
from workers.api.request import Finish, Request

TIMEOUTS = Timeouts(
    poll_period=60 * DELAY, poll_timeout=44 * DELAY, missed_polls=1, replacement=1000 * DELAY, retries=2
)
DEADLINE = 20_000 * DELAY
SIZES = [(2, 1, 1)] * 25 + [(1, 2, 1)] * 25 + [(1, 1, 2)] * 44 + [(2, 2, 4)] * 5 + [(4, 3, 12)]
"""Prefill workers, decode workers and requests. Most are small, so that a million are affordable."""
CROWDED_SEEDS, CROWDS = 50, [(1, 1, 7), (2, 1, 7), (1, 2, 9)]
"""In one schedule of so many, workers have one place, so requests wait in the router or are refused."""
PROBING_SEEDS = 25
"""Workers probe themselves in one schedule of so many, since that costs more than the rest of it."""
_STEMS = b"the same old", b"the same new", b"another text"
_DECODE_FAULTS = "crash", "stall", "broken session", "step error", "engine crash", "drain"
_INTERRUPTIONS = {*_DECODE_FAULTS, "wrong computation"} - {"step error"}
"""These can end an attempt before the router has heard the worker's last word."""


class Cluster:
    def __init__(self, seed, kinds, trace):
        self.loop = Loop(lag=seed % 2 * DELAY / 2)
        self.log = None if trace is None else partial(self._log, trace)
        self.chance = Chance(seed, kinds, self.log)
        self.network, self.devices = Network(self.loop, self.chance, self.log), {}
        self.model = self.chance.pick(MODELS)
        self.transport = self.chance.pick(("nixl", "nixl", "grpc"))
        self.outcomes = Counter({f"schedule over {self.transport}": 1})
        self.known_wrong = set()
        """The requests that had read a damaged page, and were still on its worker when that was found."""
        self._crowded = seed % CROWDED_SEEDS == 1
        self._prefills, self._decodes, self._requests = self.chance.pick(CROWDS if self._crowded else SIZES)
        # Only a long answer is still running when the order to move it arrives.
        self._answer_lengths = (1, 2, 3) if self._decodes == 1 else (2, 7, 7)
        self.places = 1 if self._crowded else 8
        self._open = 0
        self._max_requests = self._requests - self._requests // 4 * self._crowded
        self._span = (1 if self._crowded else 4) * DELAY * self._requests
        self.probe_seconds = 0 if seed % PROBING_SEEDS else 20 * DELAY
        self._workers, self._directory, self._tasks = {}, {}, []
        self._process = Process(self.loop, "router")
        self._following = asyncio.Lock()
        """A router follows the directory from one task, so never twice at once."""
        self._router = Dispatcher(
            max_requests=self._max_requests,
            pools={"decode": self._decodes},
            timeouts=TIMEOUTS,
            connect=partial(WorkerClient, network=self.network),
        )
        self._paused = set()
        self._router._enqueue = partial(self._note_pause, self._router._enqueue)
        self._router._start_attempt = partial(self._check_order, self._router._start_attempt)

    def _check_order(self, start_attempt, routed, route):
        """Prompts here are all of like length and have no short hash, so nothing may pass in the queue."""
        queued = [each for each in self._router._requests.in_state(State.QUEUED) if not each.failed_on]
        self.outcomes["waited for room"] += len(queued) > 1
        for other in queued if not (routed.begun_on or routed.failed_on) else ():
            same_tenant = other.request.tenant == routed.request.tenant
            if (
                other.begun_on
                or (same_tenant and other.request.priority < routed.request.priority)
                or other.ticket.finish_time < routed.ticket.finish_time
            ):
                raise Violation(Invariant.PROGRESS, f"{routed.request.id} passes {other.request.id}")
        start_attempt(routed, route)

    def _note_pause(self, enqueue, routed):
        if routed.state is State.PAUSED:
            self._paused.add(routed.request.id)
        enqueue(routed)

    def run(self):
        if not self.loop.run(self._process.spawn(self._main()), DEADLINE):
            raise Violation(Invariant.PROGRESS, f"requests are still waiting after {DEADLINE:g} s")
        return self.outcomes + self.chance.struck

    async def _main(self):
        for role, count in ("prefill", self._prefills), ("decode", self._decodes):
            for number in range(count):
                await self._start(role, f"{role[0].upper()}{number}")
        await asyncio.sleep(3 * DELAY)  # For the first polls.
        self.loop.call_later(self._span + 40 * DELAY, self.chance.heal)
        self._tasks += [self.loop.create_task(self._client(n)) for n in range(self._requests)]
        for worker in self._workers.values():
            for fault, strike in ("stall", self._stall), ("crash", self._kill):
                if self.chance.strikes(fault):
                    self.loop.call_later((self._span + 12 * DELAY) * self.chance.random(), strike, worker)
            if (
                self.probe_seconds
                and worker.prober.first_answers
                and self.chance.strikes("wrong computation")
            ):
                self._tasks.append(self.loop.create_task(self._compute_wrongly(worker)))
        for task in self._tasks:
            await task
        self.chance.heal()
        self._stop_probing()
        # The router stays up meanwhile, since its end would cancel whatever it had forgotten to.
        pause = 4 * DELAY
        while missing := self._missing_pages():
            if self.loop.now > DEADLINE / 4:
                raise Violation(Invariant.PAGES, missing)
            await asyncio.sleep(pause := 2 * pause)
        async with self._following:
            await self._router.close()

    async def _start(self, role, id):
        worker = SimulatedWorker(self, role, id)
        self._workers[worker.address] = worker
        await worker.process.spawn(worker.start())
        self._directory[id] = worker.address
        async with self._following:
            await self._router.follow(self._directory)

    async def _compute_wrongly(self, worker):
        worker.engine.computes_wrongly = True
        while worker.process.alive:
            if self.loop.now > DEADLINE / 8:
                raise Violation(Invariant.PROBES, f"{worker.id} computes wrongly, and is still in service")
            await asyncio.sleep(self.probe_seconds)
        self.outcomes["wrong worker taken out"] += bool(worker.prober.health_problem)

    def _stop_probing(self):
        """Or some probe would hold pages whenever they are counted."""
        self.probe_seconds = 0
        for worker in self._workers.values():
            if worker.prober and worker.process.alive:
                worker.process.spawn(worker.prober.stop())

    def _stall(self, worker):
        worker.process.stall(DELAY * self.chance.pick((10, 60, 180)))
        if self.log:
            self.log(worker.id, "stalls until", worker.process.stalled_until)

    def drain(self, worker):
        """Polls are rare here, so one falls due soon. The worker's time to drain may run out."""
        worker.leaving = True
        worker.process.spawn(self._stop(worker, DELAY * self.chance.pick((4, 100, 100))))
        self._process.spawn(self._poll(worker))

    async def _poll(self, worker):
        await asyncio.sleep(2 * DELAY)  # The router moves only a request that has had a token.
        if connection := self._router._workers.get(worker.id):
            await connection._poll()

    async def _stop(self, worker, seconds):
        await worker.stop(seconds)
        self._kill(worker)

    def restart(self, worker):
        """As the health check does, some time after a worker has turned unhealthy."""
        self.outcomes["unhealthy"] += 1
        self.network.after(10 * DELAY, self._kill, worker)

    def _kill(self, worker):
        if worker.process.alive:
            if self.log:
                self.log(worker.id, "dies")
            worker.process.die()
            self.network.disconnect(worker.process)
            self._tasks.append(self._process.spawn(self._replace(worker)))

    async def _replace(self, worker):
        await asyncio.sleep(DELAY * self.chance.pick((0.1, 0.1, 3, 30)))
        del self._directory[worker.id]
        await self._start(worker.role, f"{worker.id}'")

    async def _client(self, number):
        """One turn, and sometimes a next one, which holds the first's answer."""
        chance = self.chance
        prompt, salt = chance.pick(_STEMS)[: 2 + int(11 * chance.random())], chance.pick((b"", b"", b"s"))
        await asyncio.sleep(self._span * chance.random())
        prompt += await self._turn(f"r{number}", prompt, salt) + b"?!"
        if len(prompt) < MAX_LENGTH - 1 and chance.random() < 0.25:
            await self._turn(f"r{number}+", prompt, salt)

    async def _turn(self, id, prompt, salt):
        chance = self.chance
        length = min(chance.pick(self._answer_lengths), MAX_LENGTH - 1 - len(prompt))
        request = Request(id, prompt, length, salt=salt)
        if self._crowded:
            request = replace(request, tenant=chance.pick("aab"), priority=chance.pick((0, 0, -1)))
        while True:
            try:
                [generation] = self._router.generate([request])
                break
            except Unavailable:
                await asyncio.sleep(30 * DELAY)
            except Overloaded:
                if self._open < self._max_requests:
                    raise Violation(Invariant.PROGRESS, f"{id} is refused, with {self._open} open") from None
                self.outcomes["refused at a full queue"] += 1
                await asyncio.sleep(30 * DELAY)
        self._open += 1
        cancelled = chance.strikes("cancel")
        if cancelled:
            self.loop.call_later(14 * DELAY * chance.random(), generation.close)
        with closing(generation), ExitStack() as ending:
            ending.callback(self._note_closed)
            if chance.strikes("slow reader"):
                await asyncio.sleep(30 * DELAY)
            return self._check_answer(request, [output async for output in generation], cancelled)

    def _note_closed(self):
        self._open -= 1

    def _check_answer(self, request, outputs, cancelled):
        right = list(request.prompt)
        for _ in range(request.max_tokens):
            right.append(next_token(right))
        right = right[len(request.prompt) :]
        tokens = [output.token for output in outputs if output.token is not None]
        end = outputs[-1].finish if outputs else None
        if tokens != (right if end is Finish.LENGTH else right[: len(tokens)]):
            raise Violation(Invariant.TOKENS, f"{request.id} got {tokens}, not {right}")
        if end is not Finish.LENGTH and not (outputs[-1].error if end else cancelled):
            raise Violation(Invariant.TOKENS, f"{request.id} ends early, with no error")
        faults = sum(map(self.chance.struck.__getitem__, _DECODE_FAULTS))
        faults += self.outcomes["unhealthy"] + self.outcomes["refused for quarantine"]
        struck, error = self.chance.struck, outputs[-1].error if end else ""
        interrupted = self.outcomes["unhealthy"] or any(map(struck.__getitem__, _INTERRUPTIONS))
        if end is Finish.LENGTH and request.id in self.known_wrong - self._paused and not interrupted:
            raise Violation(Invariant.TOKENS, f"{request.id} succeeds, though it read damage that was found")
        damage = struck["damage at rest"] + struck["damage in use"]
        faults += self.outcomes["resumed onto damage"]
        discarded = (struck["wrong computation"] and "wrongly" in error) or (
            damage and "found damage" in error
        )
        self.outcomes["discarded for damage"] += "found damage" in error
        if end is Finish.ERROR and faults <= TIMEOUTS.retries and not discarded:
            raise Violation(Invariant.PROGRESS, f"{request.id} fails within its budget: {outputs[-1].error}")
        self.outcomes[{None: "request cancelled", Finish.LENGTH: "answered"}.get(end, "clear error")] += 1
        return bytes(tokens)

    def _missing_pages(self):
        for connection in self._router._workers.values():
            if connection.assigned or connection._tickets:
                return f"the router still counts requests on {connection.id}"
        for worker in self._workers.values():
            for plane, pool in worker.engine.pins.items():
                if pool.available != pool.size:
                    return f"{worker.id} has {pool.counts()} in {plane}"
            if worker.shares:
                return f"{worker.id} still counts pages against the shares of {worker.shares}"
        return None

    def _log(self, trace, *words):
        if not self.loop.ended:
            # A router's attempt ids have a random part, on which nothing depends.
            trace.append(
                re.sub(r"\.[0-9a-f]{8}\.", ".", " ".join([f"{self.loop.now:7.3f}", *map(str, words)]))
            )


class _RaiseErrors(logging.Handler):
    """Serving code logs an exception that it survives. Here that is a finding."""

    def emit(self, record):
        if not (record.exc_info and record.exc_info[0] is EngineCrash):
            asyncio.get_running_loop().call_soon(self._raise, record)

    @staticmethod
    def _raise(record):
        raise record.exc_info[1] if record.exc_info else AssertionError(record.getMessage())


@contextmanager
def _patched(machines, kinds, metrics):
    patches = {
        "transfer.handoff.source_driver.Source": machines.source,
        "transfer.handoff.handoffs.Sink": machines.sink,
        # One for all workers: it sums their outcomes, and making one costs as much as a handoff.
        "transfer.handoff.handoffs.TransferMetrics": lambda registry: metrics,
        "orchestrator.routing.connection.POLLS_AN_INTRODUCTION": 1,
        "logging.root.handlers": [_RaiseErrors()],
    }
    if "slow reader" in kinds:
        # Small enough that its request leaves the worker in mid-answer.
        patches["orchestrator.routing.request.MAX_UNREAD"] = 2
    with ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(patch(target, value))
        # A schedule's objects all live until its end, so collecting any sooner only takes time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        yield


def simulate(seeds, machines=None, kinds=RATES, trace=None):
    """Run a schedule for each seed, and count what happened. `trace`, a list, gets a line for each event."""
    totals, registry = Counter(), CollectorRegistry()
    with _patched(machines or Machines(), kinds, TransferMetrics(registry)):
        for seed in seeds:
            try:
                totals.update(Cluster(seed, kinds, trace).run())
            except Exception as error:
                error.seed = seed
                error.add_note(f"Replay it with: python -m tests.proof.soak --replay {seed}")
                raise
    count = registry.get_sample_value
    for outcome in (COMMITTED, *Cause):
        totals[f"handoff {outcome}"] = int(count("baton_handoffs_total", {"outcome": outcome}))
    totals["quarantine"] = int(count("baton_guard_trips_total", {"guard": QUARANTINE}))
    return +totals
