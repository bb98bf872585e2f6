"""The part of the built-in engine that runs on the event loop: all but the model."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from transfer.pages.layout import Layout, PageTables
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Busy, Committed, JobFailure, PrefillJob, Progress
from transfer.pages.seals import Digester, Pages, Seals
from workers.api.cache_events import CacheEvents
from workers.api.config import EngineConfig
from workers.api.engine import EngineStats
from workers.api.request import NOT_FINITE, Finish, Output, Request
from workers.engines.base.engine import BaseEngine
from workers.engines.base.grammar import Matcher
from workers.engines.base.loop import StepLoop
from workers.engines.base.sampler import Sampler
from workers.engines.base.sequence import State
from workers.engines.torch.drafting import Drafter
from workers.engines.torch.integrity import Integrity, all_pages
from workers.engines.torch.paging import Paging
from workers.engines.torch.runner import ChunkInput
from workers.engines.torch.scheduler import Schedule, Scheduler
from workers.engines.torch.scoring import PromptScorer
from workers.engines.torch.sequence import PagedSequence

logger = logging.getLogger(__name__)

# One failed step may be its batch's fault. Several in a row mean a broken device, which a restart may mend.
_MOST_FAILED_STEPS = 3


class SteppingEngine(BaseEngine[PagedSequence]):
    least_computed = 0
    tier_problem = None

    def __init__(
        self,
        layout: Layout,
        sizes: Mapping[str, int],
        max_length: int,
        vocab_size: int,
        config: EngineConfig,
        digester: Digester,
        speculate: int = 0,
    ) -> None:
        super().__init__(max_length, vocab_size)
        self.layout = layout
        self.max_sequences, self.step_tokens = config.max_sequences, config.chunk_tokens
        self._paging = Paging(layout, sizes, self._wake)
        self.pins = self._paging.pools
        self.seals = Seals(self.pins, [digester])
        self._integrity = Integrity(layout, self._paging.pools, self.seals)
        self._paging.on_take, self._paging.on_publish = self._integrity.taken, self._integrity.published
        self._suspects: list[Pages] = []
        self._scheduler = Scheduler(self._paging, config.chunk_tokens, config.max_sequences)
        self._drafter = Drafter(speculate, max_length)
        self._step_loop = StepLoop()
        self._samplers: dict[PagedSequence, Sampler] = {}
        self._scorers: dict[PagedSequence, PromptScorer] = {}
        self._prompt_tokens = self._failed_steps = 0

    @abstractmethod
    async def _compute(self, work: Mapping[PagedSequence, ChunkInput]) -> list[Output]:
        """Queue a step's writes, off the event loop, and return each sampler's outputs, in order."""

    def recheck(self, pages: Pages) -> None:
        self._suspects.append(pages)
        self._step_loop.wake()

    def keep(self, request: Request, committed: Committed) -> None:
        sequence = self._commit(committed)
        sequence.move_to(State.PREFILLING)
        self._adopt(sequence)
        self._end(sequence)
        self._wake()

    def cache_events(self, cursor: int) -> CacheEvents:
        return self._paging.journal.since(cursor)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        unplaced = sum(not each.is_probe for each in scheduler.unplaced)
        prompts = (each for each in self._table.sequences.values() if each.state is State.PREFILLING)
        return EngineStats(
            running=sum(not each.is_probe for each in scheduler.running) - unplaced,
            waiting=sum(not each.is_probe for each in scheduler.waiting) + unplaced,
            owed_tokens=sum(each.remaining for each in prompts),
            pages=self._paging.counts(),
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._scheduler.preemptions,
            step_seconds=self._step_loop.step_seconds,
            work=self._step_loop.work,
            damaged_pages=self.seals.damaged_pages,
            accepted_drafts=self._drafter.accepted,
            rejected_drafts=self._drafter.rejected,
        )

    async def run(self, emit: Callable[[list[Output]], None]) -> None:
        await self._step_loop.run(partial(self._table.flush, emit), self._step)

    def _request_sequence(self, request: Request) -> PagedSequence:
        prefix = Prefix([*request.prompt, *request.generated], request.salt)
        # The same prompt again resumes before its last token; a conversation's next message, after it.
        points = {self.layout.resume_point(len(request.prompt) - back) for back in (0, 1)}
        sequence = PagedSequence(
            request.id, prefix, request.priority, request.tenant, resume_points=points, request=request
        )
        sequence.read_length = len(prefix) if request.generated else 0
        return sequence

    def _job_sequence(self, job: PrefillJob) -> PagedSequence:
        return PagedSequence(job.id, job.prefix, job.priority, job.tenant, job=job)

    def _hit(self, sequence: PagedSequence, limit: int) -> int:
        return self._paging.hit(sequence, limit)

    def _tokens(self, sequence: PagedSequence) -> Sequence[int]:
        return sequence.prefix.tokens

    def _cached_pages(self, sequence: PagedSequence, limit: int) -> tuple[int, PageTables]:
        hit = self._paging.hit(sequence, limit)
        return hit, self._paging.pages_at(sequence, hit)

    def _enqueue(self, sequence: PagedSequence) -> None:
        self._scheduler.enqueue(sequence)

    def _adopt(self, sequence: PagedSequence) -> None:
        self._scheduler.adopt(sequence)

    def _constrain(self, sequence: PagedSequence, matcher: Matcher) -> None:
        self._sampler(sequence).matcher = matcher

    def _quarantine(self, sequence: PagedSequence) -> None:
        self._scheduler.quarantine(sequence)

    def _fits(self, sequence: PagedSequence) -> bool:
        return sequence.state is State.SET_ASIDE or bool(sequence.tables) or self._scheduler.fits(sequence)

    def _remove(self, sequence: PagedSequence) -> None:
        self._samplers.pop(sequence, None)
        self._scorers.pop(sequence, None)
        self._drafter.forget(sequence)
        self._scheduler.remove(sequence)
        self.seals.flush()

    def _wake(self) -> None:
        self._scheduler.grant()
        self._step_loop.wake()

    def _sampler(self, sequence: PagedSequence) -> Sampler:
        if (sampler := self._samplers.get(sequence)) is None:
            assert sequence.request
            sampler = self._samplers[sequence] = Sampler(sequence.request)
        return sampler

    def _scorer(self, sequence: PagedSequence) -> PromptScorer | None:
        """A sequence that starts anew, as after damage, also scores anew."""
        if sequence.request and sequence.scores_prompt and not sequence.computed:
            self._scorers[sequence] = PromptScorer(sequence.request)
        return self._scorers.get(sequence)

    async def _step(self) -> bool:
        if self._suspects:
            await self._step_loop.wait_for_model(self._check(self._suspects.pop()))
            return True
        if self._end_doubted() or self._restart_spoiled():
            return True
        if self._moving:
            await self._stop_moving()
            return True
        if self._failed_steps >= _MOST_FAILED_STEPS:
            raise RuntimeError(f"{self._failed_steps} steps in a row failed; the log has the causes")
        schedule = self._scheduler.schedule()
        for sequence in schedule.admitted:
            sequence.admitted_at = time.monotonic()
        for sequence in schedule.refused:
            self._fail_job(sequence, Busy("its pages are held for other handoffs"))
        for sequence in schedule.cached:
            self._report(sequence)
        if schedule.ends:
            await self._run_model(schedule.ends, self._draft(schedule))
        return bool(schedule.ends or schedule.refused or schedule.cached)

    async def _stop_moving(self) -> None:
        """Damage that came to light after a move could no longer end the answer, so look for it first."""
        moving, self._moving = self._moving, []
        pages = all_pages(sequence for sequence in moving if sequence.state is not State.ENDED)
        await self._step_loop.wait_for_model(self._check(pages))
        self._end_doubted()
        for sequence in moving:
            if sequence.state not in (State.SET_ASIDE, State.ENDED):
                self._stop_compiling(sequence)
                sequence.move_to(State.SET_ASIDE)
                self._scheduler.set_aside(sequence)
                # Its partial pages too, which will not be written again.
                for plane, table in sequence.tables.items():
                    self.seals.add(plane, list(table.values()))
                self.seals.flush()
                self._table.add_output(Output(sequence.id, None, Finish.MOVED))

    def _draft(self, schedule: Schedule) -> dict[PagedSequence, list[int]]:
        chosen = self._drafter.choose(schedule.ends, schedule.budget)
        return {
            each: drafts for each, drafts in chosen.items() if self._scheduler.add_drafts(each, len(drafts))
        }

    async def _run_model(
        self, ends: Mapping[PagedSequence, int], drafts: Mapping[PagedSequence, list[int]]
    ) -> None:
        work, unchecked = {}, self._integrity.due(ends)
        for sequence, end in ends.items():
            tokens, sampler = sequence.prefix.tokens[sequence.computed : end], None
            prompt_tokens = len(tokens)
            # A job's callback may have ended it just now.
            if sequence.request and end >= len(sequence.prefix) and sequence.state is not State.ENDED:
                sampler = self._sampler(sequence)
                prompt_tokens -= sequence.state is State.DECODING
            if not sequence.is_probe:
                self._prompt_tokens += prompt_tokens
            intact: Future[bool] | None = Future() if unchecked else None
            scorer = None if sequence.state is State.ENDED else self._scorer(sequence)
            tokens.extend(guessed := drafts.get(sequence, ()))
            work[sequence] = ChunkInput(
                tokens, sequence.computed, sequence.tables, sampler, intact, scorer, len(guessed)
            )
        try:
            step = self._compute_and_check(work, unchecked) if unchecked else self._compute(work)
            outputs = await self._step_loop.wait_for_model(step)
        except Exception as error:
            logger.exception("a step of %d sequences failed", len(work))
            self._failed_steps += 1
            self._scheduler.finish(computed=False)
            for sequence in ends:
                if not sequence.spoiled:
                    self._fail(sequence, Finish.ERROR, f"the model's step failed: {error}")
            return
        self._failed_steps = 0
        spans = [(end - sequence.computed, end) for sequence, end in ends.items()]
        self._step_loop.count_step(spans, has_probe=any(sequence.is_probe for sequence in ends))
        self._finish_step(work, outputs)

    def _finish_step(self, work: Mapping[PagedSequence, ChunkInput], outputs: list[Output]) -> None:
        by_id: dict[str, list[Output]] = {}
        for output in outputs:
            by_id.setdefault(output.request_id, []).append(output)
        for sequence, chunk in work.items():
            if chunk.drafts and sequence.id in by_id:
                # Every output but the last was drafted, so its state is in the pages.
                accepted = len(by_id[sequence.id]) - 1
                sequence.prefix.tokens.extend(chunk.tokens[-chunk.drafts :][:accepted])
                self._drafter.count(chunk.drafts, accepted)
        self._scheduler.finish()
        for sequence, chunk in work.items():
            if sequence.spoiled:
                continue
            if sequence.job:
                self._report(sequence)
            elif sequence.id in by_id and sequence.state is not State.ENDED:
                sequence.read_length = max(sequence.read_length, chunk.start)
                *drafted, last = by_id[sequence.id]
                for output in drafted:
                    self._deliver(sequence, output)
                self._append(sequence, last)

    async def _compute_and_check(
        self, work: Mapping[PagedSequence, ChunkInput], pages: Pages
    ) -> list[Output]:
        """The check runs beside the model. Sampling waits for it, and so does all that follows the step."""
        checking = asyncio.create_task(self._check(pages))

        def conclude(_: object) -> None:
            checked = not (checking.cancelled() or checking.exception())
            for sequence, chunk in work.items():
                assert chunk.intact
                chunk.intact.set_result(checked and not sequence.spoiled)

        checking.add_done_callback(conclude)
        try:
            return await self._compute(work)
        finally:
            await checking

    async def _check(self, pages: Pages) -> None:
        if damaged := await self.seals.damaged(pages):
            sequences = [*self._scheduler.holders(), *self._scheduler.waiting]
            for sequence in self._integrity.discard(damaged, sequences):
                self._doubt(sequence)

    def _restart_spoiled(self) -> bool:
        """Returns whether there were any. A reservation's turn comes once it is committed."""
        spoiled = [s for s in self._scheduler.holders() if s.spoiled and s.state is not State.RESERVED]
        for sequence in spoiled:
            if sequence.reported:
                self._fail_job(sequence, JobFailure("pages that it was computed from proved damaged"))
            else:
                self._scheduler.restart(sequence)
                if sequence.cached_tokens:
                    sequence.cached_tokens = None
        return bool(spoiled)

    def _append(self, sequence: PagedSequence, output: Output) -> None:
        if scorer := self._scorers.pop(sequence, None):
            output.prompt_scores = scorer.scores
            if not scorer.is_sound:
                output = Output(sequence.id, None, Finish.ERROR, error=NOT_FINITE)
        if output.token is not None:
            if sequence.state is State.PREFILLING:
                sequence.move_to(State.DECODING)
            sequence.prefix.tokens.append(output.token)
            if output.finish is None and len(sequence.prefix) >= self.max_length:
                output.finish = Finish.LENGTH
        self._deliver(sequence, output)

    def _report(self, sequence: PagedSequence) -> None:
        if sequence.job and sequence.state is State.PREFILLING:
            sequence.reported = True
            self.seals.flush()
            sequence.job.on_progress(
                Progress(sequence.computed, sequence.tables, sequence.cached_tokens or 0)
            )
        # The callback may have cancelled it.
        if not sequence.remaining and sequence.state is not State.ENDED:
            self._end(sequence)
