"""One schedule: the real router, some workers and some clients, under the faults that a seed picks."""

import asyncio
import logging
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from unittest.mock import patch

from orchestrator.routing.backend import Unavailable
from orchestrator.routing.dispatcher import Dispatcher
from orchestrator.routing.timeouts import Timeouts
from tests.proof.guards import Machines
from tests.proof.simulation.chance import RATES, Chance
from tests.proof.simulation.connection import Client
from tests.proof.simulation.engine import MAX_LENGTH, MODELS, next_token
from tests.proof.simulation.loop import Loop
from tests.proof.simulation.workers import Worker
from tests.proof.violation import Invariant, Violation
from workers.api.request import Finish, Request

TIMEOUTS = Timeouts(poll_period=60, poll_timeout=20, missed_polls=1, replacement=1000, retries=2)
DEADLINE = 20_000.0
SIZES = [(2, 1, 1)] * 25 + [(1, 2, 1)] * 25 + [(1, 1, 2)] * 44 + [(2, 2, 4)] * 5 + [(4, 3, 12)]
"""Prefill workers, decode workers and requests. Most are small, so that a million are affordable."""
_STEMS = b"the same old", b"the same new", b"another text"
_DECODE_FAULTS = "crash", "stall", "broken session", "step error", "drain"


class Cluster:
    def __init__(self, seed, machines, kinds, trace):
        self.machines, self.loop = machines, Loop()
        self.log = None if trace is None else partial(self._log, trace)
        self.chance = Chance(seed, kinds, self.log)
        self.model = self.chance.pick(MODELS)
        self.outcomes = Counter()
        self.broken_leases = set()
        prefills, decodes, self._requests = self.chance.pick(SIZES)
        # Only a long answer is still running when the order to move it arrives.
        self._answer_lengths = (1, 2, 3) if decodes == 1 else (2, 7, 7)
        self._span = 4.0 * self._requests
        self.workers = {f"P{n}": Worker(self, "prefill", f"P{n}") for n in range(prefills)}
        self.workers |= {f"D{n}": Worker(self, "decode", f"D{n}") for n in range(decodes)}
        self._directory, self._tasks = {}, []
        self._router = Dispatcher(
            max_requests=self._requests,
            pools={"decode": decodes},
            timeouts=TIMEOUTS,
            connect=partial(Client, self),
        )

    def run(self):
        main = self.loop.create_task(self._main())
        self.loop.run(DEADLINE)
        if not main.done():
            raise Violation(Invariant.PROGRESS, f"requests are still waiting at time {DEADLINE:g}")
        return self.outcomes + self.chance.struck

    async def _main(self):
        for worker in self.workers.values():
            await self._list(worker)
        self.loop.call_later(self._span + 30, self.chance.heal)
        self._tasks += [self.loop.create_task(self._client(n)) for n in range(self._requests)]
        self._tasks += [self.loop.create_task(self._crash(w)) for w in self.workers.values() if self._hit(w)]
        for task in self._tasks:
            await task
        self.chance.heal()
        # The router stays up meanwhile, since its end would cancel whatever it had forgotten to.
        pause = 8
        while missing := self._missing_pages():
            if self.loop.now > DEADLINE / 4:
                raise Violation(Invariant.PAGES, missing)
            await asyncio.sleep(pause := 2 * pause)
        await self._router.close()

    def _hit(self, worker):
        """Stall the worker, maybe; and whether it is to crash."""
        if self.chance.strikes("stall"):
            self.loop.call_later((self._span + 8) * self.chance.random(), self._stall, worker)
        return self.chance.strikes("crash")

    def _stall(self, worker):
        worker.stalled_until = self.loop.now + self.chance.pick((10, 60, 120))
        if self.log:
            self.log(worker.id, "stalls until", worker.stalled_until)

    async def _crash(self, worker):
        await asyncio.sleep((self._span + 8) * self.chance.random())
        await self._replace(worker)

    def drain(self, worker):
        worker.draining = True
        self._tasks.append(self.loop.create_task(self._drain(worker)))

    async def _drain(self, worker):
        """Polls are rare here, so one falls due at once. The worker's time to drain may run out."""
        if connection := self._router._workers.get(worker.id):
            await connection._poll()
        deadline = self.loop.now + self.chance.pick((4, 100, 100))
        while (worker.requests or worker.source.leases) and self.loop.now < deadline:  # noqa: ASYNC110
            await asyncio.sleep(2)
        await self._replace(worker)

    async def _replace(self, worker):
        if not worker.alive:
            return
        if self.log:
            self.log(worker.id, "dies")
        worker.die()
        await asyncio.sleep(self.chance.pick((0.1, 3, 30)))
        del self._directory[worker.id]
        successor = self.workers[worker.address] = Worker(self, worker.role, f"{worker.id}'")
        await self._list(successor)

    async def _list(self, worker):
        self._directory[worker.id] = worker.address
        await self._router.follow(self._directory)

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
        while True:
            try:
                [generation] = self._router.generate([request])
                break
            except Unavailable:
                await asyncio.sleep(30)
        cancelled = chance.strikes("cancel")
        if cancelled:
            self.loop.call_later(10 * chance.random(), generation.close)
        with closing(generation):
            if chance.strikes("slow reader"):
                await asyncio.sleep(20)
            return self._check_answer(request, [output async for output in generation], cancelled)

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
        if (
            end is Finish.ERROR
            and sum(map(self.chance.struck.__getitem__, _DECODE_FAULTS)) <= TIMEOUTS.retries
        ):
            raise Violation(Invariant.PROGRESS, f"{request.id} fails within its budget: {outputs[-1].error}")
        self.outcomes[{None: "request cancelled", Finish.LENGTH: "answered"}.get(end, "clear error")] += 1
        return bytes(tokens)

    def _missing_pages(self):
        for worker in self.workers.values():
            for plane, pool in worker.engine.pins.items():
                if pool.available != pool.size:
                    return f"{worker.id} has {pool.counts()} in {plane}"
        return None

    def _log(self, trace, *words):
        trace.append(" ".join([f"{self.loop.now:7.2f}", *map(str, words)]))


class _RaiseErrors(logging.Handler):
    """Serving code logs an exception that it survives. Here that is a finding."""

    def emit(self, record):
        asyncio.get_running_loop().call_soon(self._raise, record)

    @staticmethod
    def _raise(record):
        raise record.exc_info[1] if record.exc_info else AssertionError(record.getMessage())


@contextmanager
def _strict():
    with ExitStack() as stack:
        # Small enough that a slow reader's request leaves its worker in mid-answer.
        stack.enter_context(patch("orchestrator.routing.request.MAX_UNREAD", 2))
        stack.enter_context(patch.object(logging.root, "handlers", [_RaiseErrors()]))
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        yield


def simulate(seeds, machines=None, kinds=RATES, trace=None):
    """Run a schedule for each seed, and count what happened. `trace`, a list, gets a line for each event."""
    totals, machines = Counter(), machines or Machines()
    with _strict():
        for seed in seeds:
            try:
                totals.update(Cluster(seed, machines, kinds, trace).run())
            except Exception as error:
                error.seed = seed
                error.add_note(f"Replay it with: python -m tests.proof.soak --replay {seed}")
                raise
    return totals
