"""vLLM behind the `Engine` interface."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transfer.pages.reservations import Committed, PrefillJob, Progress, Reservation
from transfer.protocol.settings import HandoffSettings
from workers.api.engine import Engine, EngineStats
from workers.api.request import Finish, Output, Request
from workers.checkpoint.files import Checkpoint
from workers.engines.base.grammar import GrammarError, Grammars
from workers.engines.base.request_checks import request_problem, token_problem
from workers.engines.vllm.blocks import Blocks
from workers.engines.vllm.entries import Entry, Generation, Job
from workers.engines.vllm.ledger import Ledger
from workers.engines.vllm.planes import map_cache
from workers.engines.vllm.sampling import Translator, add_logprobs, uses_v1_runner
from workers.engines.vllm.shard import RankShard
from workers.engines.vllm.steps import Executor, Step


class VllmEngine(Engine):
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
        manager, self._connector = self._scheduler.kv_cache_manager, self._scheduler.get_kv_connector()
        ranks, groups = self._connector.ranks, manager.kv_cache_config.kv_cache_groups
        cache = map_cache(groups, manager.coordinator.single_type_managers, ranks[0].layers)
        self.layout, self.identity = cache.layout, identity
        self.max_length = config.model_config.max_model_len
        self._changed = asyncio.Event()
        self._blocks = Blocks(manager.block_pool, on_free=self._changed.set)
        self.pins = {plane.name: self._blocks for plane in self.layout.planes}
        self._ledger = self._connector.admissions = Ledger(self._scheduler, cache, self._blocks)
        self.shards = [RankShard(rank.address, cache, settings, self._horizon) for rank in ranks]
        self._vocab_size = config.model_config.get_vocab_size()
        self._executor = Executor(core, thread, self._vocab_size)
        self._translator = Translator(core.request_block_hasher, self._vocab_size, uses_v1_runner(config))
        self._grammars = Grammars(checkpoint)
        self._depth = config.max_concurrent_batches
        self._names = map(str, itertools.count())
        self._by_id: dict[str, Entry] = {}
        self._claims: dict[int, Generation] = {}
        """By the `id` of their reservation."""
        self._probe: Generation | None = None
        """What `uncached` last looked up, kept so that its blocks are hashed once."""
        self._in_flight: deque[Step] = deque()
        self._reporting: int | None = None
        self._outputs: list[Output] = []
        self._refusals: dict[str, tuple[PrefillJob, str]] = {}
        self._prompt_tokens = self._generated_tokens = self._preemptions = 0

    def add(self, request: Request, committed: Committed | None = None) -> None:
        self._require_new(request.id)
        self._changed.set()
        if committed:
            entry = self._claims.pop(id(committed.reservation))
            entry.cached_tokens = committed.cached_tokens
        else:
            try:
                entry = self._generation(request)
            except ValueError as error:
                self._outputs.append(Output(request.id, None, Finish.INVALID, error=str(error)))
                return
        self._by_id[request.id] = entry
        if request.grammar is None:
            self._start(entry)
        else:
            entry.compiling = asyncio.create_task(self._compile(entry, request.grammar))

    def prefill(self, job: PrefillJob) -> None:
        self._require_new(job.id)
        self._changed.set()
        if problem := token_problem(job.prefix.tokens, len(job.prefix), self.max_length, self._vocab_size):
            self._refusals[job.id] = job, problem
        else:
            self._by_id[job.id] = entry = Job(self._translator.job(next(self._names), job), job=job)
            self._ledger.enter(entry)

    def cancel(self, id: str) -> None:
        self._refusals.pop(id, None)
        self._outputs = [output for output in self._outputs if output.request_id != id]
        if id in self._by_id:
            self._end(id)

    def uncached(self, request: Request) -> int:
        try:
            self._probe = self._generation(request)
        except ValueError:
            return 0
        native = self._probe.native
        return int(native.num_tokens) - 1 - self._ledger.hit(native)

    async def reserve(self, request: Request) -> Reservation:
        claim = self._generation(request)
        claim.granted = asyncio.Event()
        self._ledger.enter(claim)
        self._changed.set()
        try:
            await claim.granted.wait()
        except asyncio.CancelledError:
            self._ledger.remove(claim)
            self._changed.set()
            raise
        assert claim.reservation
        self._claims[id(claim.reservation)] = claim
        return claim.reservation

    def quarantine(self, reservation: Reservation) -> None:
        self._blocks.quarantined.update(*(table.values() for table in reservation.empty.values()))

    def release(self, reservation: Reservation) -> None:
        self._blocks.quarantined.difference_update(*(table.values() for table in reservation.empty.values()))
        self._ledger.remove(self._claims.pop(id(reservation)))
        self._changed.set()

    def stats(self) -> EngineStats:
        running = len(self._scheduler.running)
        return EngineStats(
            running=running,
            waiting=len(self._by_id) - running,
            pages=self._blocks.counts(),
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._preemptions,
            step_seconds=self._executor.busy_seconds,
        )

    async def run(self, emit: Callable[[list[Output]], None]) -> None:
        stepping = asyncio.create_task(self._step_for_ever(emit))
        losses = [asyncio.wrap_future(shard.lost) for shard in self.shards]
        try:
            await asyncio.wait([stepping, *losses], return_when=asyncio.FIRST_COMPLETED)
            if stepping.done():
                stepping.result()
            raise RuntimeError("a tensor-parallel rank has ended; the log has the cause")
        finally:
            stepping.cancel()
            self._executor.shut_down()

    async def _step_for_ever(self, emit: Callable[[list[Output]], None]) -> None:
        while True:
            self._changed.clear()
            while self._refusals:
                job, problem = self._refusals.pop(next(iter(self._refusals)))
                job.on_failure(problem)
            if self._outputs:
                outputs, self._outputs = self._outputs, []
                emit(outputs)
            computes = self._scheduler.has_requests() and await self._launch()
            if computes and len(self._in_flight) < self._depth:
                continue
            if not self._in_flight:
                await self._changed.wait()
                continue
            while True:
                await self._finish()
                if computes or not self._in_flight:
                    break
            # Where vLLM would spin on requests that wait for a handoff or for pinned blocks, sleep.
            if not computes:
                await self._changed.wait()

    async def _launch(self) -> bool:
        """Schedule a step and queue it. Returns whether it computes anything."""
        plan = self._ledger.schedule()
        step = Step(self._connector.steps, plan, {}, {})
        for name, count in plan.num_scheduled_tokens.items():
            entry = self._ledger.entries[name]
            if isinstance(entry, Job):
                step.ends[name] = entry.native.num_computed_tokens
            elif isinstance(entry, Generation) and not entry.native.is_prefill_chunk:
                count -= entry.sampling
                entry.sampling = True
                if entry.matcher:
                    step.matchers[name] = entry.matcher
            self._prompt_tokens += count
        for name in plan.preempted_req_ids or ():
            self._preemptions += 1
            self._changed.set()
            # Its pins would outlive it, and two half-pinned jobs could wait for each other's blocks.
            if isinstance(self._ledger.entries.get(name), Job):
                self._fail(name, Finish.ERROR, "busy: its pages were needed for other sequences")
        await self._executor.forward(step)
        if plan.total_num_scheduled_tokens:
            # A grammar's next mask depends on its last token.
            while any(step.matchers.keys() & earlier.matchers for earlier in self._in_flight):
                await self._finish()
            for name, problem in (await self._executor.sample(step)).items():
                self._fail(name, Finish.INVALID, problem)
        self._in_flight.append(step)
        return bool(plan.total_num_scheduled_tokens)

    async def _finish(self) -> None:
        step = self._in_flight[0]
        result = await self._executor.result(step)
        self._in_flight.popleft()
        # Jobs report first, while they still hold their blocks.
        self._reporting = step.number
        for name, length in step.ends.items():
            if isinstance(entry := self._ledger.entries.get(name), Job):
                progress = Progress(length, self._ledger.tables(entry, length), entry.cached_tokens or 0)
                entry.job.on_progress(progress)
                if length == len(entry.job.prefix):
                    self.cancel(entry.job.id)
        self._reporting = None
        for batch in self._scheduler.update_from_output(step.plan, result).values():
            for update in batch.outputs:
                if isinstance(entry := self._ledger.entries.get(update.request_id), Generation):
                    self._deliver(entry, update)
        if step.plan.total_num_scheduled_tokens:
            self._changed.set()

    def _horizon(self) -> int:
        """A job's report concerns its own step. Any other fence covers the steps scheduled ahead too."""
        return self._reporting or int(self._connector.steps)

    def _deliver(self, entry: Generation, update: Any) -> None:
        request = entry.request
        if not update.new_token_ids:
            self._fail(entry.name, Finish.ERROR, f"vLLM ended the request: {update.finish_reason}")
            return
        (token,) = update.new_token_ids
        try:
            complete = entry.matcher is not None and entry.matcher.advance(token)
        except GrammarError as error:
            self._fail(entry.name, Finish.INVALID, str(error))
            return
        output = Output(request.id, token)
        if complete or token in request.stop_tokens:
            output.finish = Finish.STOP
        elif update.finish_reason is not None:
            output.finish = Finish.LENGTH
        if request.sampling.logprobs is not None:
            add_logprobs(output, update.new_logprobs, request.sampling.logprobs)
        output.cached_tokens, entry.cached_tokens = min(entry.cached_tokens or 0, len(request.prompt)), 0
        self._generated_tokens += 1
        self._outputs.append(output)
        if output.finish:
            self._end(request.id)

    async def _compile(self, entry: Generation, grammar: str) -> None:
        request = entry.request
        try:
            entry.matcher = await asyncio.to_thread(self._grammars.matcher, grammar, request.generated)
        except Exception as error:  # tokenizers and llguidance raise no narrower type
            self._end(request.id)
            self._outputs.append(Output(request.id, None, Finish.INVALID, error=str(error)))
        else:
            self._start(entry)

    def _start(self, entry: Generation) -> None:
        entry.granted = None
        self._ledger.enter(entry)
        self._changed.set()

    def _fail(self, name: str, finish: Finish, problem: str) -> None:
        match self._ledger.entries.get(name):
            case Job(job=job):
                self._end(job.id)
                self._refusals[job.id] = job, problem
            case Generation(request=request):
                self._end(request.id)
                self._outputs.append(Output(request.id, None, finish, error=problem))

    def _end(self, id: str) -> None:
        entry = self._by_id.pop(id)
        self._ledger.remove(entry)
        if isinstance(entry, Generation) and entry.compiling:
            entry.compiling.cancel()
        self._changed.set()

    def _generation(self, request: Request) -> Generation:
        """Raises `ValueError` for a request that no worker could serve."""
        probe, self._probe = self._probe, None
        if probe and probe.request is request:
            return probe
        if problem := request_problem(request, self.max_length, self._vocab_size):
            raise ValueError(problem)
        return Generation(self._translator.generation(next(self._names), request), request=request)

    def _require_new(self, id: str) -> None:
        if id in self._by_id:
            raise ValueError(f"the id {id!r} is in use on this worker")
