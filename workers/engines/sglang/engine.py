"""SGLang behind the `Engine` interface.

Its prefill worker computes the whole prompt and draws the first token. Its decode worker computes no prompt.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from transfer.pages.layout import Role
from transfer.pages.pool import PageCounts
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Committed, JobFailure, NoRoom, PrefillJob, Progress, Reservation
from transfer.pages.seals import Pages, Seals
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.tasks import Tasks
from workers.api.engine import EngineStats
from workers.api.request import FEATURES, Finish, Output, Request
from workers.api.work import Work
from workers.engines.base.engine import BaseEngine
from workers.engines.base.grammar import Matcher
from workers.engines.base.ranks import ForwardingShard, RankConnection
from workers.engines.base.request_checks import request_problem
from workers.engines.base.sequence import State
from workers.engines.sglang.holds import HeldPages
from workers.engines.sglang.messages import (
    Command,
    Commit,
    Drop,
    Generated,
    Held,
    Hello,
    Load,
    Report,
    Submit,
)
from workers.engines.sglang.process import Schedulers, SglangFailed
from workers.engines.sglang.sequence import SglangSequence, encode_sampling, job_request

Mode = Literal["prefill", "decode", "both"]

_ANSWER_KEYS = ("weights", "config", "dtype", "quantization", "kv_cache_dtype", "deterministic", "engine")


class SglangShard(ForwardingShard):
    def fence(self) -> Awaitable[None]:
        """A rank has waited for the device before it tells of any page. See `Held`."""
        passed = asyncio.get_running_loop().create_future()
        passed.set_result(None)
        return passed


class SglangEngine(BaseEngine[SglangSequence]):
    features = frozenset(FEATURES) - {"prompt_logprobs"}

    def __init__(
        self,
        schedulers: Schedulers,
        hellos: Sequence[Hello],
        mode: Mode,
        vocab_size: int,
        identity: Mapping[str, str],
        settings: HandoffSettings,
    ) -> None:
        """Blocks."""
        hello = hellos[0]
        super().__init__(hello.max_length, vocab_size)
        self.layout, self.identity = hello.layout, {**identity, **hello.identity}
        self.max_sequences, self.step_tokens = hello.max_sequences, hello.step_tokens
        self.needs_handoff = mode == "decode"
        self._schedulers, self._mode = schedulers, mode
        self._speculates, self._on_cpu = hello.speculates, hello.on_cpu
        self._ranks = [RankConnection(each.address) for each in hellos]
        self.shards = [
            SglangShard(rank, 0, rank.submit("open", settings).result())
            for rank in self._ranks
            if mode != "both"
        ]
        self.pins = self._pages = {
            name: HeldPages(size, self._wake) for name, size in hello.pool_pages.items()
        }
        self.seals = Seals(self.pins, self.shards)
        self._numbers = itertools.count(1)
        self._rooms: dict[int, SglangSequence] = {}
        """All that SGLang has been given and not told to drop."""
        self._pinned_jobs: set[SglangSequence] = set()
        """They have ended, and SGLang keeps their pages for the leases."""
        self._first_reports: dict[tuple[int, int], tuple[Held, int]] = {}
        self._quarantined: Counter[str] = Counter()
        self._cache_epoch = 0
        self._rechecks: set[asyncio.Task[None]] = set()
        self._tasks = Tasks()
        self._changed = asyncio.Event()
        self._load = Load(0, False, 0, PageCounts(), 0, 0, 0, 0, Work())
        self._commands, self._heard = 0, time.monotonic()
        self._emit: Callable[[list[Output]], None] = lambda _: None

    @property
    def answer_identity(self) -> Mapping[str, str]:
        keys = self.identity if self.identity["deterministic"] == "True" else _ANSWER_KEYS
        return {key: self.identity[key] for key in keys}

    def add(self, request: Request, committed: Committed | None = None) -> None:
        warms_up = any(request is each for batch in self.warm_up_batches for each in batch)
        if committed is None and not warms_up and self.uncached(request):
            error = (
                "no prefill worker gave it the prompt's pages, and SGLang's decode worker cannot compute them"
            )
            self._table.add_output(Output(request.id, None, Finish.ERROR, error=error))
            self._wake()
        else:
            super().add(request, committed)

    def uncached(self, request: Request) -> int:
        """All of its tokens, since the source draws the first of the answer."""
        return super().uncached(request) + 1 if self.needs_handoff and self._is_valid(request) else 0

    async def reserve(self, owner: Request | PrefillJob, length: int | None = None) -> Reservation:
        if not self.needs_handoff:
            raise NoRoom("only a decode worker of SGLang can take pages over")
        self._looked_up = sequence = self._checked_sequence(owner)
        try:
            return await super().reserve(owner)
        except NoRoom:
            if sequence.refusal:
                raise SglangFailed(sequence.refusal) from None
            raise

    def recheck(self, pages: Pages) -> None:
        task = self._tasks.spawn(self._recheck(pages))
        self._rechecks.add(task)
        task.add_done_callback(self._rechecks.discard)

    def stats(self) -> EngineStats:
        load, pages = self._load, self._load.pages
        sequences = [each for each in self._table.sequences.values() if not each.is_probe]
        running = min(load.running, len(sequences))
        counted = self._counted_planes()
        quarantined = min(pages.live, sum(self._quarantined[name] for name in counted))
        pinned = sum(self._pages[name].pinned for name in counted) if self._mode == "prefill" else 0
        pinned = min(pages.live, pinned)
        prompts = [each for each in sequences if each.state is State.PREFILLING and not each.reservation]
        return EngineStats(
            running=running,
            waiting=len(sequences) - running,
            pages=replace(
                pages, live=pages.live - pinned - quarantined, pinned=pinned, quarantined=quarantined
            ),
            prompt_tokens=load.prompt_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=load.preemptions,
            step_seconds=time.monotonic() - self._heard if self._awaits_word else 0.0,
            work=load.work,
            damaged_pages=self.seals.damaged_pages,
            accepted_drafts=load.accepted_drafts,
            rejected_drafts=load.rejected_drafts,
            owed_tokens=sum(each.length - each.computed for each in prompts),
        )

    async def run(self, emit: Callable[[list[Output]], None]) -> None:
        self._emit = emit
        self._tasks.spawn(self._settle_when_woken())
        try:
            await self._schedulers.listen(self._receive)
        finally:
            self.close()
            await self._tasks.cancel()

    def close(self) -> None:
        self._schedulers.close()
        for rank in self._ranks:
            rank.close()

    def _is_valid(self, request: Request) -> bool:
        try:
            self._looked_up = self._checked_sequence(request)
        except ValueError:
            return False
        return True

    def _request_sequence(self, request: Request) -> SglangSequence:
        if request.scores_prompt:
            raise ValueError("SGLang's workers do not score prompts; leave out echo and prompt_logprobs")
        if request.sampling.min_p and self._speculates:
            raise ValueError("SGLang takes no min_p while it speculates; leave it out")
        if self._speculates and self._on_cpu and request.sampling.temperature and request.sampling.top_k != 1:
            raise ValueError("on a CPU, SGLang only answers greedily while it speculates; set temperature 0")
        return SglangSequence(request.id, request, next(self._numbers), request=request)

    def _job_sequence(self, job: PrefillJob) -> SglangSequence:
        if self._mode != "prefill":
            raise ValueError("only a prefill worker of SGLang can hand pages over")
        request = job_request(job)
        if problem := request_problem(request, self.max_length, self._vocab_size):
            raise ValueError(problem)
        return SglangSequence(job.id, request, next(self._numbers), job=job)

    def _hit(self, sequence: SglangSequence, limit: int) -> int:
        return 0

    def _enqueue(self, sequence: SglangSequence) -> None:
        if sequence.asked.is_constrained:
            sequence.compiling = asyncio.create_task(self._compile_on_ranks(sequence))
        if sequence.state is State.RESERVING or not (sequence.compiling or self._rechecks):
            self._submit(sequence)
        elif sequence.state is not State.COMPILING:
            sequence.submitting = self._tasks.spawn(self._submit_when_ready(sequence))

    def _adopt(self, sequence: SglangSequence) -> None:
        if sequence.state is not State.COMPILING:
            self._send(Commit(sequence.room))

    async def _matcher(self, request: Request) -> Matcher:
        """The ranks have the real one."""
        compiling = self._table.sequences[request.id].compiling
        assert compiling
        await compiling
        return Matcher(None)

    def _constrain(self, sequence: SglangSequence, matcher: Matcher) -> None:
        if sequence.reservation:
            sequence.compiling = None
            self._send(Commit(sequence.room))
        else:
            self._submit(sequence)

    def _quarantine(self, sequence: SglangSequence) -> None:
        """SGLang keeps the pages until it is told to drop them."""
        self._quarantined.update(_sizes(sequence))

    def _fits(self, sequence: SglangSequence) -> bool:
        if sequence.reservation or not self._quarantined:
            return True
        needed = self.layout.manifest(sequence.length)
        return all(
            len(needed[name]) + count < self._pages[name].size for name, count in self._quarantined.items()
        )

    def _remove(self, sequence: SglangSequence) -> None:
        if sequence.state is State.QUARANTINED:
            self._quarantined -= _sizes(sequence)
        if sequence.submitting:
            sequence.submitting.cancel()
        if compiling := sequence.compiling:
            if not compiling.cancel() and not compiling.cancelled():
                compiling.exception()  # Nobody waits for it now.
            for rank in self._ranks:
                rank.submit("forget", sequence.room)
        if sequence.held:
            self._pinned_jobs.add(sequence)
        else:
            self._drop(sequence)

    def _wake(self) -> None:
        self._changed.set()

    async def _compile_on_ranks(self, sequence: SglangSequence) -> None:
        request = replace(sequence.asked, prompt=())
        calls = [rank.submit("compile", sequence.room, request) for rank in self._ranks]
        for error in await asyncio.gather(*map(asyncio.wrap_future, calls)):
            if error:
                raise error

    async def _submit_when_ready(self, sequence: SglangSequence) -> None:
        try:
            if sequence.compiling:
                await sequence.compiling
        except Exception as error:
            self._fail(sequence, Finish.ERROR, str(error))
            self._wake()
            return
        # A sink that tries again must not get the damaged page again.
        while self._rechecks:
            await asyncio.wait(self._rechecks)
        self._submit(sequence)

    def _submit(self, sequence: SglangSequence) -> None:
        request, reserves = sequence.asked, sequence.state is State.RESERVING
        # A probe is there to be computed, so it finds no other's pages.
        cache_key = f"{self._cache_epoch}/{request.salt.hex()}/{sequence.room if sequence.is_probe else ''}"
        if not reserves:
            sequence.compiling = None
        most = 1 if self._mode == "prefill" else self._tokens_left(sequence)
        self._rooms[sequence.room] = sequence
        self._send(Submit(sequence.room, request, most, cache_key, handoff=reserves or bool(sequence.job)))

    def _tokens_left(self, sequence: SglangSequence) -> int:
        return min(
            sequence.asked.max_tokens - len(sequence.asked.generated), self.max_length - sequence.length
        )

    def _drop(self, sequence: SglangSequence) -> None:
        if self._rooms.pop(sequence.room, None):
            self._send(Drop(sequence.room))

    def _send(self, command: Command) -> None:
        if not self._awaits_word:
            self._heard = time.monotonic()
        self._commands += 1
        self._schedulers.send(command)

    @property
    def _awaits_word(self) -> bool:
        return self._load.stepping or self._load.commands < self._commands

    def _counted_planes(self) -> list[str]:
        """Those whose pages are the ones that SGLang counts: of its full pool, and of its window's."""
        windows = [
            plane for plane in self.layout.planes if plane.role is Role.WINDOW and plane.page_tokens > 1
        ]
        return [plane.name for plane in (*self.layout.planes[:1], *windows[:1])]

    async def _recheck(self, pages: Pages) -> None:
        """SGLang cannot evict a given page. Under a new cache key, it finds none of the old ones."""
        if damaged := await self.seals.damaged(pages):
            self.seals.report(damaged)
            self._cache_epoch += 1

    async def _settle_when_woken(self) -> None:
        while True:
            await self._changed.wait()
            self._settle()

    def _settle(self) -> None:
        self._changed.clear()
        while self._moving:
            if (sequence := self._moving.pop()).state is not State.ENDED:
                self._deliver(sequence, Output(sequence.id, None, Finish.MOVED))
        for job in list(self._pinned_jobs):
            if all(self._pages[name].can_let_go(pages) for name, pages in job.held.items()):
                for name, pages in job.held.items():
                    self._pages[name].let_go(pages)
                self._pinned_jobs.remove(job)
                self._drop(job)
        self._table.flush(self._emit)

    def _receive(self, reports: Sequence[Report]) -> None:
        for report in reports:
            match report:
                case Load():
                    self._load, self._heard = report, time.monotonic()
                case Held():
                    if self._all_ranks_hold(report) and (sequence := self._live(report.room)):
                        (self._computed if sequence.job else self._reserved)(sequence, report)
                case Generated(room, outputs):
                    if sequence := self._rooms.get(room):
                        self._generated(sequence, outputs)
                case _:
                    raise SglangFailed(report.detail)
        self._settle()

    def _live(self, room: int) -> SglangSequence | None:
        sequence = self._rooms.get(room)
        return sequence if sequence and sequence.state is not State.ENDED else None

    def _all_ranks_hold(self, held: Held) -> bool:
        key = held.room, held.length
        first, count = self._first_reports.pop(key, (held, 0))
        if held != first:
            raise SglangFailed("SGLang's ranks hold different pages for one request")
        if count + 1 < len(self._ranks):
            self._first_reports[key] = first, count + 1
        return count + 1 == len(self._ranks)

    def _add_pages(self, sequence: SglangSequence, held: Held) -> None:
        """Raises `SglangFailed` if they are not the manifest, for then no handoff could be trusted."""
        whole = held.length == sequence.length
        for plane in self.layout.planes:
            table, pages = sequence.tables.setdefault(plane.name, {}), held.pages.get(plane.name, ())
            span = plane.span(held.length) if whole or not plane.slides else range(0)
            if len(table) + len(pages) != len(span):
                raise SglangFailed(
                    f"SGLang has {len(table) + len(pages)} pages in plane {plane.name} "
                    f"for {held.length} tokens, where Baton expects {len(span)}; serve with --prefill 0"
                )
            table.update(zip(span[len(table) :], pages, strict=True))

    def _reserved(self, sequence: SglangSequence, held: Held) -> None:
        self._add_pages(sequence, held)
        request, hits = sequence.asked, {name: dict[int, int]() for name in sequence.tables}
        prefix, sampling = (
            Prefix([*request.prompt, *request.generated], request.salt),
            encode_sampling(request),
        )
        sequence.grant(Reservation(request.id, prefix, held.length, hits, sequence.tables, sampling=sampling))

    def _computed(self, sequence: SglangSequence, held: Held) -> None:
        assert sequence.job
        self._add_pages(sequence, held)
        sequence.written += held.written
        for name, numbers in held.pages.items():
            plane, pages = self.layout[name], np.array(numbers, dtype=np.int64)
            earlier = sequence.held.get(name, pages[:0])
            if plane.role in (Role.KV, Role.INDEX_K):
                self._pages[name].hold(pages, sequence.written[len(earlier) :])
            else:
                self._pages[name].hold(pages)
            sequence.held[name] = np.concatenate([earlier, pages])
        sequence.computed = held.length
        sequence.job.on_progress(Progress(held.length, sequence.tables, held.cached_tokens))
        if held.length == sequence.length:
            self.cancel(sequence.id)

    def _generated(self, sequence: SglangSequence, outputs: Sequence[Output]) -> None:
        if sequence.job or sequence.state in (State.RESERVING, State.RESERVED, State.QUARANTINED):
            self._ended_unasked(sequence, outputs[-1].error)
            return
        for output in outputs:
            if sequence.state is State.PREFILLING:
                sequence.move_to(State.DECODING)
            if not sequence.answered:
                sequence.cached_tokens = output.cached_tokens
            output.cached_tokens = 0
            if self._mode == "prefill" and output.finish is Finish.LENGTH and self._tokens_left(sequence) > 1:
                output.finish = None
                self._ask_again(sequence, output)
            self._deliver(sequence, output)

    def _ask_again(self, sequence: SglangSequence, output: Output) -> None:
        """A prefill worker gives one token at a time, which is enough for a probe."""
        assert output.token is not None
        self._drop(sequence)
        sequence.room = next(self._numbers)
        sequence.asked = replace(sequence.asked, generated=[*sequence.asked.generated, output.token])
        self._enqueue(sequence)

    def _ended_unasked(self, sequence: SglangSequence, error: str) -> None:
        """SGLang has refused a job or a reservation, or given one up."""
        if sequence.reservation:
            raise SglangFailed(f"SGLang freed pages that a handoff may still write to: {error}")
        for name, pages in sequence.held.items():
            self._pages[name].lose(pages)
        sequence.held, sequence.refusal = {}, error
        self._pinned_jobs.discard(sequence)
        self._drop(sequence)
        if sequence.job:
            self._fail_job(sequence, JobFailure(error))
        else:
            self._end(sequence)


def _sizes(sequence: SglangSequence) -> Counter[str]:
    return Counter({name: len(table) for name, table in sequence.tables.items() if table})
