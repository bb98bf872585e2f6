"""vLLM behind the `Engine` interface."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from vllm import __version__

from transfer.pages.layout import PageTables
from transfer.pages.reservations import Busy, JobFailure, PrefillJob, Progress
from transfer.pages.seals import Pages
from transfer.protocol.settings import HandoffSettings
from workers.api.engine import EngineStats
from workers.api.request import Finish, Output, Request
from workers.checkpoint.files import Checkpoint
from workers.engines.base.engine import BaseEngine
from workers.engines.base.grammar import GrammarError, Matcher
from workers.engines.base.loop import StepLoop
from workers.engines.base.matchers import Matchers
from workers.engines.base.sequence import State
from workers.engines.vllm.block_hashes import BlockHasher
from workers.engines.vllm.blocks import Blocks
from workers.engines.vllm.drafts import Drafts
from workers.engines.vllm.integrity import Integrity
from workers.engines.vllm.opaque import OPAQUE_CACHE
from workers.engines.vllm.planes import DFLASH_MANAGER, CacheMap, map_cache
from workers.engines.vllm.sampling import Translator, add_logprobs, uses_v1_runner
from workers.engines.vllm.scheduler import SchedulerAdapter
from workers.engines.vllm.scores import add_prompt_scores
from workers.engines.vllm.sequence import VllmSequence
from workers.engines.vllm.shard import open_shards
from workers.engines.vllm.steps import Executor, QueuedStep

_ANSWER_KEYS = ("weights", "config", "variant", "dtype", "quantization", "kv_cache_dtype", "deterministic")

_MOST_UNREAD_TOKENS = 256
"""More than the steps in flight can give one request, which its matcher has yet to see."""


class VllmEngine(BaseEngine[VllmSequence]):
    def __init__(
        self,
        core: Any,
        thread: ThreadPoolExecutor,
        checkpoint: Checkpoint,
        identity: Mapping[str, str],
        settings: HandoffSettings,
    ) -> None:
        """`core` is vLLM's `EngineCore`, made on `thread` with Baton's connector. Blocks."""
        config, self._scheduler = core.vllm_config, core.scheduler
        super().__init__(config.model_config.max_model_len, config.model_config.get_vocab_size())
        manager, self._connector = self._scheduler.kv_cache_manager, self._scheduler.get_kv_connector()
        ranks, groups = self._connector.ranks, manager.kv_cache_config.kv_cache_groups
        managers = manager.coordinator.single_type_managers
        cache = map_cache(groups, managers, ranks[0].layers) if ranks else OPAQUE_CACHE
        if config.num_prefill_lookahead_tokens:
            cache = replace(cache, layout=replace(cache.layout, lookahead=True))
        self.layout, self.identity = cache.layout, identity
        self.tier_problem = _tier_problem(config, cache, managers)
        limits = config.scheduler_config
        self.max_sequences, self.step_tokens = limits.max_num_seqs, limits.max_num_batched_tokens
        self._drafts = Drafts(config, self._scheduler)
        self.least_computed = 1 + self._drafts.dropped_tokens
        self._step_loop = StepLoop()
        self._blocks = Blocks(manager.block_pool, on_free=self._wake)
        self.pins = {plane.name: self._blocks for plane in self.layout.planes}
        self._adapter = self._connector.admissions = SchedulerAdapter(self._scheduler, cache, self._blocks)
        self.shards = open_shards([rank.address for rank in ranks], cache, settings, self._horizon)
        self._integrity = Integrity(manager, cache, self._blocks, self.shards)
        self.seals = self._integrity.seals
        self._suspects: list[Pages] = []
        self._executor = Executor(core, thread, self._step_loop, self._vocab_size)
        hasher = BlockHasher.for_pool(manager.block_pool)
        self._translator = Translator(hasher, self._vocab_size, uses_v1_runner(config))
        self._sampler = "baton" if uses_v1_runner(config) else f"vllm {__version__.split('.')[:2]}"
        self._matchers = Matchers(checkpoint)
        self._depth = config.max_concurrent_batches
        self._is_pipeline = config.parallel_config.pipeline_parallel_size > 1
        self._names = map(str, itertools.count())
        self._in_flight: deque[QueuedStep] = deque()
        self._reporting: int | None = None
        self._prompt_tokens = self._preemptions = 0

    @property
    def answer_identity(self) -> Mapping[str, str]:
        # Deterministic mode promises the same bits, which other kernels or ranks would not give.
        keys = self.identity if self.identity.get("deterministic") == "True" else _ANSWER_KEYS
        return {key: self.identity.get(key, "") for key in keys} | {"sampler": self._sampler}

    def uncached(self, request: Request) -> int:
        return super().uncached(request) if self.shards else 0

    def recheck(self, pages: Pages) -> None:
        self._suspects.append(pages)
        self._wake()

    def stats(self) -> EngineStats:
        probes = {sequence.name for sequence in self._table.sequences.values() if sequence.is_probe}
        running = sum(native.request_id not in probes for native in self._scheduler.running)
        prompts = (each.native for each in self._table.sequences.values() if each.state is State.PREFILLING)
        return EngineStats(
            owed_tokens=sum(max(0, each.num_tokens - each.num_computed_tokens) for each in prompts),
            running=running,
            waiting=len(self._table.sequences) - len(probes) - running,
            pages=self._blocks.counts(),
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._preemptions,
            step_seconds=self._step_loop.step_seconds,
            work=self._step_loop.work,
            damaged_pages=self.seals.damaged_pages,
            accepted_drafts=self._drafts.accepted,
            rejected_drafts=self._drafts.rejected,
        )

    async def run(self, emit: Callable[[list[Output]], None]) -> None:
        stepping = asyncio.create_task(self._step_loop.run(partial(self._table.flush, emit), self._step))
        losses = [asyncio.wrap_future(shard.lost) for shard in self.shards]
        try:
            await asyncio.wait([stepping, *losses], return_when=asyncio.FIRST_COMPLETED)
            if stepping.done():
                stepping.result()
            raise RuntimeError("a tensor-parallel rank has ended; the log has the cause")
        finally:
            stepping.cancel()
            self._executor.shut_down()

    def _request_sequence(self, request: Request) -> VllmSequence:
        return VllmSequence(request.id, self._translator.request(next(self._names), request), request=request)

    def _job_sequence(self, job: PrefillJob) -> VllmSequence:
        return VllmSequence(job.id, self._translator.job(next(self._names), job), job=job)

    def _hit(self, sequence: VllmSequence, limit: int) -> int:
        return min(self._adapter.hit(sequence.native), limit)

    def _tokens(self, sequence: VllmSequence) -> Sequence[int]:
        return list(sequence.native.all_token_ids)

    def _cached_pages(self, sequence: VllmSequence, limit: int) -> tuple[int, PageTables]:
        return self._adapter.cached_pages(sequence.native, limit)

    def _enqueue(self, sequence: VllmSequence) -> None:
        # vLLM cannot hold back a last token, so the whole sequence waits for its grammar.
        if sequence.state is State.COMPILING:
            return
        if sequence.spoiled:
            self._restart(sequence)
        else:
            self._adapter.enqueue(sequence)

    def _adopt(self, sequence: VllmSequence) -> None:
        self._enqueue(sequence)

    async def _matcher(self, request: Request) -> Matcher:
        return await self._matchers.matcher(request)

    def _constrain(self, sequence: VllmSequence, matcher: Matcher) -> None:
        sequence.matcher = matcher
        self._enqueue(sequence)

    def _quarantine(self, sequence: VllmSequence) -> None:
        self._blocks.quarantined.update(_empty_pages(sequence))
        self._adapter.quarantine(sequence)

    def _fits(self, sequence: VllmSequence) -> bool:
        return self._adapter.fits(sequence)

    def _remove(self, sequence: VllmSequence) -> None:
        if sequence.state is State.QUARANTINED:
            self._blocks.quarantined.difference_update(_empty_pages(sequence))
        self._adapter.remove(sequence)
        self._wake()

    def _wake(self) -> None:
        self._step_loop.wake()

    async def _step(self) -> bool:
        while self._suspects:
            self._discard(await self._step_loop.wait_for_model(self._integrity.recheck(self._suspects.pop())))
        if self._moving:
            await self._stop_moving()
        self._end_doubted()
        computes = self._scheduler.has_requests() and await self._launch()
        # A sequence in a pipeline decodes only every few steps, and the empty ones between count too.
        computes = computes or (self._is_pipeline and self._scheduler.running)
        if not computes:
            while self._in_flight:
                await self._finish()
        elif len(self._in_flight) >= self._depth:
            await self._finish()
        # Where vLLM would spin on requests that wait for a handoff or for pinned blocks, the loop sleeps.
        return bool(computes)

    async def _stop_moving(self) -> None:
        """vLLM cannot keep a stopped request's blocks, so its prefix cache has to serve the next worker."""
        moving, self._moving = self._moving, []
        # Damage that came to light after a move could no longer end the answer.
        pages = self._integrity.computed_pages(
            each for each in moving if each.name in self._adapter.sequences
        )
        self._discard(await self._step_loop.wait_for_model(self._integrity.recheck(pages)))
        for sequence in moving:
            if sequence.state is not State.ENDED:
                self._deliver(sequence, Output(sequence.id, None, Finish.MOVED))

    async def _launch(self) -> bool:
        """Schedule a step and queue it. Returns whether it computes anything."""
        self._drafts.limit()
        schedule, sequences = self._adapter.schedule(), self._adapter.sequences
        step = QueuedStep(self._connector.steps, schedule)
        step.drafts = self._drafts.proposed(schedule, sequences, self._adapter.admitted)
        for name, count in schedule.num_scheduled_tokens.items():
            sequence = sequences[name]
            step.spans.append((count, sequence.native.num_computed_tokens))
            count -= len(schedule.scheduled_spec_decode_tokens.get(name, ()))
            if sequence.job:
                step.ends[name] = min(sequence.native.num_computed_tokens, len(sequence.job.prefix))
            elif not sequence.native.is_prefill_chunk:
                if sequence.state is State.DECODING:
                    count -= 1
                else:
                    sequence.move_to(State.DECODING)
                if sequence.matcher and sequence.matcher.may_forbid(_MOST_UNREAD_TOKENS):
                    step.matchers[name] = sequence.matcher
            if sequence.is_probe:
                step.has_probe = True
            else:
                self._prompt_tokens += count
        for name in schedule.preempted_req_ids or ():
            self._preemptions += 1
            self._wake()
            # A job's pins would outlive it, and two half-pinned jobs could wait for each other's blocks.
            if (preempted := sequences.get(name)) and preempted.job:
                self._fail_job(preempted, Busy("its pages were needed for other sequences"))
        self._integrity.begin(
            step.number, schedule, sequences, self._adapter.admitted, self._drafts.late_tokens
        )
        await self._executor.forward(step)
        if schedule.total_num_scheduled_tokens:
            # A grammar's next mask depends on its last token.
            while any(step.matchers.keys() & earlier.matchers for earlier in self._in_flight):
                await self._finish()
            drafts = await self._drafts.to_mask(step, self._executor)
            for name, problem in (await self._executor.sample(step, drafts)).items():
                if name in sequences:
                    self._fail(sequences[name], Finish.INVALID, problem)
        self._in_flight.append(step)
        return bool(schedule.total_num_scheduled_tokens)

    async def _finish(self) -> None:
        step, sequences = self._in_flight[0], self._adapter.sequences
        result = await self._executor.result(step)
        self._discard(await self._step_loop.wait_for_model(self._integrity.damaged(step.number)))
        self._in_flight.popleft()
        # Jobs report first, while they still hold their blocks.
        self._reporting = step.number
        for name, length in step.ends.items():
            if (sequence := sequences.get(name)) and (job := sequence.job):
                sequence.reported, tables = True, self._adapter.tables(sequence, length)
                job.on_progress(Progress(length, tables, sequence.cached_tokens or 0))
                if length == len(job.prefix):
                    self.cancel(job.id)
        self._reporting = None
        self._drafts.count(step.drafts, result)
        for batch in self._scheduler.update_from_output(step.schedule, result).values():
            for update in batch.outputs:
                for index in range(len(update.new_token_ids) or 1):
                    # A stop token may end it in the middle of a step's tokens.
                    if (sequence := sequences.get(update.request_id)) and sequence.request:
                        output = _output(sequence.request, sequence.matcher, update, index)
                        if not sequence.answered:
                            add_prompt_scores(output, sequence.request, update)
                        self._deliver(sequence, output)
        self._integrity.end(step.number)
        if step.spans:
            await self._drafts.schedule_next(self._executor)
            self._step_loop.count_step(step.spans, has_probe=step.has_probe)
            self._wake()

    def _discard(self, damaged: Pages) -> None:
        if not damaged:
            return
        readers, spoiled = self._integrity.discard(damaged, self._adapter.sequences.values())
        for sequence in readers:
            self._doubt(sequence)
        self._end_doubted()
        for sequence in spoiled:
            if sequence.state is State.ENDED:
                continue
            if sequence.reservation:
                sequence.spoiled = True
            elif sequence.reported:
                self._fail_job(sequence, JobFailure("pages that it was computed from proved damaged"))
            else:
                self._restart(sequence)
        self._wake()

    def _restart(self, sequence: VllmSequence) -> None:
        """To vLLM it is aborted and another request comes, so what steps in flight give for it is dropped."""
        old, name = sequence.native, next(self._names)
        self._adapter.remove(sequence)
        if request := sequence.request:
            generated = list(old.all_token_ids)[len(request.prompt) :]
            sequence.native = self._translator.request(name, replace(request, generated=generated))
        else:
            assert sequence.job
            sequence.native = self._translator.job(name, sequence.job)
        sequence.native.arrival_time = old.arrival_time
        sequence.hit, sequence.spoiled = 0, False
        if sequence.cached_tokens:
            sequence.cached_tokens = None
        self._adapter.enqueue(sequence)

    def _horizon(self) -> int:
        """A job's report concerns its own step. Any other fence covers the steps scheduled ahead too."""
        return self._reporting or int(self._connector.steps)


def _tier_problem(config: Any, cache: CacheMap, managers: Sequence[Any]) -> str | None:
    if not config.cache_config.enable_prefix_caching:
        return "tiers store what is in the prefix cache, and vLLM's option enable_prefix_caching is off"
    if not cache.layout.planes:
        return "Baton cannot read the pages of this cache, so it can neither check nor store them"
    if cache.layout.resume_tokens > config.model_config.max_model_len:
        return "a part of this model's cache is a ring, from which no other request can resume"
    if any(type(manager).__name__ == DFLASH_MANAGER for manager in managers):
        return "a DFlash drafter's cached window has gaps, and a tier stores whole resume points"
    return None


def _empty_pages(sequence: VllmSequence) -> list[int]:
    assert sequence.reservation
    return [page for table in sequence.reservation.empty.values() for page in table.values()]


def _output(request: Request, matcher: Matcher | None, update: Any, index: int) -> Output:
    """One token of vLLM's `EngineCoreOutput`, in Baton's terms. Advances the grammar."""
    if not update.new_token_ids:
        return Output(request.id, None, Finish.ERROR, error=f"vLLM ended the request: {update.finish_reason}")
    token = update.new_token_ids[index]
    try:
        complete = matcher is not None and matcher.advance(token)
    except GrammarError as error:
        return Output(request.id, None, Finish.INVALID, error=str(error))
    output = Output(request.id, token)
    if complete or token in request.stop_tokens:
        output.finish = Finish.STOP
    elif update.finish_reason is not None and index == len(update.new_token_ids) - 1:
        output.finish = Finish.LENGTH
    if request.sampling.logprobs is not None:
        add_logprobs(output, update.new_logprobs, index, request.sampling.logprobs)
    return output
