"""The part of the built-in engine that runs on the event loop: all but the model."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from transfer.pages.layout import Layout
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Committed, PrefillJob, Progress, Reservation
from workers.api.cache_events import CacheEvents
from workers.api.config import EngineConfig
from workers.api.engine import Engine, EngineStats
from workers.api.request import Finish, Output, Request
from workers.engines.base.grammar import Matcher
from workers.engines.base.request_checks import request_problem, token_problem
from workers.engines.base.sampler import Sampler
from workers.engines.torch.paging import Paging
from workers.engines.torch.runner import Work
from workers.engines.torch.scheduler import Scheduler
from workers.engines.torch.sequence import Claim, Entry, Sequence

logger = logging.getLogger(__name__)

# One failed step may be its batch's fault. Several in a row mean a broken device, which a restart may mend.
_MOST_FAILED_STEPS = 3


@dataclass(eq=False, kw_only=True)
class _Generation(Sequence):
    sampler: Sampler
    sampled: bool = False
    compiling: asyncio.Task[None] | None = None


@dataclass(eq=False, kw_only=True)
class _Job(Sequence):
    job: PrefillJob


class SteppingEngine(Engine):
    least_computed = 0

    def __init__(
        self, layout: Layout, sizes: Mapping[str, int], max_length: int, vocab_size: int, config: EngineConfig
    ) -> None:
        self.layout, self.max_length, self._vocab_size = layout, max_length, vocab_size
        self._paging = Paging(layout, sizes, self._wake)
        self.pins = self._paging.pools
        self._scheduler = Scheduler(self._paging, config.chunk_tokens, config.max_sequences)
        self._sequences: dict[str, Sequence] = {}
        self._outputs: list[Output] = []
        self._moving: list[Sequence] = []
        self._refusals: dict[str, tuple[PrefillJob, str]] = {}
        self._changed = asyncio.Event()
        self._step_began: float | None = None
        self._prompt_tokens = self._generated_tokens = self._failed_steps = 0

    @abstractmethod
    async def _compute(self, work: Mapping[Sequence, Work]) -> list[Output]:
        """Queue a step's writes, and return an output for each sampler."""

    @abstractmethod
    async def _matcher(self, grammar: str, generated: list[int]) -> Matcher: ...

    def add(self, request: Request, committed: Committed | None = None) -> None:
        self._require_new(request.id)
        if problem := self._problem(request):
            if committed:
                self._scheduler.release(committed.reservation)
            self._outputs.append(Output(request.id, None, Finish.INVALID, error=problem))
        else:
            sequence = _Generation(
                request.id, _prefix(request), request.priority, request.tenant, sampler=Sampler(request)
            )
            # The same prompt again resumes before its last token; a next turn, after it.
            sequence.landmarks = {self.layout.resume_point(len(request.prompt) - back) for back in (0, 1)}
            if committed:
                self._scheduler.adopt(sequence, committed)
            else:
                self._scheduler.enqueue(sequence)
            self._sequences[request.id] = sequence
            if request.grammar is not None:
                sequence.paused = True
                sequence.compiling = asyncio.create_task(self._compile(sequence, request.grammar))
        self._wake()

    def prefill(self, job: PrefillJob) -> None:
        self._require_new(job.id)
        if problem := token_problem(job.prefix.tokens, len(job.prefix), self.max_length, self._vocab_size):
            self._refusals[job.id] = job, problem
        else:
            self._sequences[job.id] = sequence = _Job(
                job.id, job.prefix, job.priority, job.tenant, is_job=True, job=job
            )
            self._scheduler.enqueue(sequence)
        self._wake()

    def cancel(self, id: str) -> None:
        self._refusals.pop(id, None)
        self._outputs = [output for output in self._outputs if output.request_id != id]
        if sequence := self._sequences.get(id):
            self._end(sequence)
            self._wake()

    def set_aside(self, id: str) -> bool:
        if (sequence := self._sequences.get(id)) and sequence not in self._moving:
            self._moving.append(sequence)
            self._changed.set()
        return True

    def uncached(self, request: Request) -> int:
        if self._problem(request):
            return 0
        entry = Entry(request.id, _prefix(request))
        length = len(entry.prefix) - 1
        return length - self._paging.hit(entry, length)

    async def reserve(self, request: Request) -> Reservation:
        if problem := self._problem(request):
            raise ValueError(problem)
        granted = asyncio.Event()
        claim = Claim(request.id, _prefix(request), request.priority, request.tenant, on_grant=granted.set)
        self._scheduler.enqueue(claim)
        self._wake()
        try:
            await granted.wait()
        except asyncio.CancelledError:
            if claim.reservation:
                self._scheduler.release(claim.reservation)
            else:
                self._scheduler.remove(claim)
            self._wake()
            raise
        assert claim.reservation
        return claim.reservation

    def keep(self, request: Request, committed: Committed) -> None:
        sequence = Sequence(request.id, committed.reservation.prefix)
        self._scheduler.adopt(sequence, committed)
        self._scheduler.remove(sequence)
        self._wake()

    def quarantine(self, reservation: Reservation) -> None:
        self._scheduler.quarantine(reservation)
        self._wake()

    def release(self, reservation: Reservation) -> None:
        self._scheduler.release(reservation)
        self._wake()

    def cache_events(self, cursor: int) -> CacheEvents:
        return self._paging.journal.since(cursor)

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.line),
            pages=self._paging.counts(),
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._scheduler.preemptions,
            step_seconds=0.0 if self._step_began is None else time.monotonic() - self._step_began,
        )

    async def run(self, emit: Callable[[list[Output]], None]) -> None:
        while True:
            self._changed.clear()
            while self._refusals:
                job, problem = self._refusals.pop(next(iter(self._refusals)))
                job.on_failure(problem)
            while self._moving:
                if self._is_live(sequence := self._moving.pop(0)):
                    self._scheduler.set_aside(sequence)
                    self._outputs.append(Output(sequence.id, None, Finish.MOVED))
            if self._outputs:
                outputs, self._outputs = self._outputs, []
                emit(outputs)
            if self._failed_steps >= _MOST_FAILED_STEPS:
                raise RuntimeError(f"{self._failed_steps} steps in a row failed; the log has the causes")
            plan = self._scheduler.plan()
            for sequence in plan.refused:
                self._fail(sequence, Finish.ERROR, "busy: its pages are held for other handoffs")
            for sequence in plan.cached:
                self._report(sequence)
            if plan.work:
                await self._step(plan.work)
            elif not plan.refused and not plan.cached:
                await self._changed.wait()

    async def _step(self, ends: dict[Sequence, int]) -> None:
        work = {}
        for sequence, end in ends.items():
            tokens, sampler = sequence.prefix.tokens[sequence.computed : end], None
            self._prompt_tokens += len(tokens)
            if isinstance(sequence, _Generation) and end == len(sequence.prefix):
                sampler = sequence.sampler
                self._prompt_tokens -= sequence.sampled
            work[sequence] = Work(tokens, sequence.computed, sequence.tables, sampler)
        self._step_began = time.monotonic()
        try:
            outputs = await self._compute(work)
        except Exception as error:
            logger.exception("a step of %d sequences failed", len(work))
            self._failed_steps += 1
            self._scheduler.finish(computed=False)
            for sequence in ends:
                self._fail(sequence, Finish.ERROR, f"the model's step failed: {error}")
            return
        finally:
            self._step_began = None
        self._failed_steps = 0
        self._scheduler.finish()
        by_id = {output.request_id: output for output in outputs}
        for sequence in ends:
            if not isinstance(sequence, _Generation):
                self._report(sequence)
            elif sequence.id in by_id and self._is_live(sequence):
                self._deliver(sequence, by_id[sequence.id])

    def _deliver(self, sequence: _Generation, output: Output) -> None:
        if output.token is not None:
            if not sequence.sampled:
                output.cached_tokens = min(sequence.cached_tokens or 0, len(sequence.sampler.request.prompt))
            sequence.sampled = True
            sequence.prefix.tokens.append(output.token)
            self._generated_tokens += 1
            if output.finish is None and len(sequence.prefix) >= self.max_length:
                output.finish = Finish.LENGTH
        self._outputs.append(output)
        if output.finish:
            self._end(sequence)

    def _report(self, sequence: Sequence) -> None:
        if isinstance(sequence, _Job) and self._is_live(sequence):
            sequence.job.on_progress(
                Progress(sequence.computed, sequence.tables, sequence.cached_tokens or 0)
            )
            if not sequence.remaining and self._is_live(sequence):
                self._end(sequence)

    async def _compile(self, sequence: _Generation, grammar: str) -> None:
        sampler = sequence.sampler
        try:
            sampler.matcher = await self._matcher(grammar, sampler.generated)
            sequence.paused = False
        except Exception as error:  # tokenizers and llguidance raise no narrower type
            self._fail(sequence, Finish.INVALID, str(error))
        self._wake()

    def _fail(self, sequence: Sequence, finish: Finish, problem: str) -> None:
        if self._is_live(sequence):
            self._end(sequence)
            if isinstance(sequence, _Job):
                self._refusals[sequence.id] = sequence.job, problem
            else:
                self._outputs.append(Output(sequence.id, None, finish, error=problem))

    def _end(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        self._scheduler.remove(sequence)
        if isinstance(sequence, _Generation) and sequence.compiling:
            sequence.compiling.cancel()

    def _is_live(self, sequence: Sequence) -> bool:
        return self._sequences.get(sequence.id) is sequence

    def _wake(self) -> None:
        self._scheduler.grant()
        self._changed.set()

    def _require_new(self, id: str) -> None:
        if id in self._sequences:
            raise ValueError(f"the id {id!r} is in use on this worker")

    def _problem(self, request: Request) -> str | None:
        return request_problem(request, self.max_length, self._vocab_size)


def _prefix(request: Request) -> Prefix:
    return Prefix([*request.prompt, *request.generated], request.salt)
