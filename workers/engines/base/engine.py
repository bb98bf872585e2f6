"""What every engine does alike: it checks, tracks, cancels and ends requests, jobs and reservations."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Generic

from transfer.pages.layout import PageTables
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import (
    Busy,
    CachedSequence,
    Committed,
    JobFailure,
    NoRoom,
    PrefillJob,
    Reservation,
)
from workers.api.admission import Admission, Stage
from workers.api.engine import Engine
from workers.api.request import Finish, Output, Request
from workers.engines.base.grammar import Matcher
from workers.engines.base.request_checks import request_problem, token_problem
from workers.engines.base.sequence import State
from workers.engines.base.table import S, SequenceTable

_DAMAGED = "pages that this answer was computed from proved damaged, so discard this answer and ask again"
_NO_ROOM = "it needs more pages than this worker has outside quarantine, where reads have not ended"


class BaseEngine(Engine, Generic[S]):
    """An engine adds a scheduler behind the abstract methods, and a `run` that steps and flushes `_table`.

    It reports what a step gave through `_deliver`, `_fail`, `_fail_job` and `_end`.
    """

    def __init__(self, max_length: int, vocab_size: int) -> None:
        self.max_length, self._vocab_size = max_length, vocab_size
        self._table: SequenceTable[S] = SequenceTable()
        self._compiling: dict[S, asyncio.Task[None]] = {}
        self._reserving: dict[S, asyncio.Event] = {}
        self._looked_up: S | None = None
        """What `uncached` last looked up, kept so that its pages are hashed once."""
        self._generated_tokens = 0
        self._moving: list[S] = []
        self._doubted: list[S] = []

    @abstractmethod
    def _request_sequence(self, request: Request) -> S:
        """Takes no pages. Raises `ValueError` for a request that the engine cannot serve."""

    @abstractmethod
    def _job_sequence(self, job: PrefillJob) -> S: ...

    @abstractmethod
    def _hit(self, sequence: S, limit: int) -> int:
        """How many of its first `limit` tokens are in the prefix cache."""

    @abstractmethod
    def _enqueue(self, sequence: S) -> None:
        """Let a sequence wait for pages. One that is `RESERVING` gets them through its `grant`."""

    @abstractmethod
    def _adopt(self, sequence: S) -> None:
        """Run a sequence on the pages of its reservation, which is committed."""

    @abstractmethod
    async def _matcher(self, request: Request) -> Matcher:
        """Compile a grammar, off the event loop. Raises `TimeoutError` if that takes too long."""

    @abstractmethod
    def _constrain(self, sequence: S, matcher: Matcher) -> None:
        """A sequence has left `COMPILING`, and may sample from now on."""

    @abstractmethod
    def _quarantine(self, sequence: S) -> None: ...

    @abstractmethod
    def _fits(self, sequence: S) -> bool:
        """False if it lacks pages that it may not get while the quarantine lasts. It must block no other."""

    @abstractmethod
    def _remove(self, sequence: S) -> None:
        """Take a sequence from the scheduler and give its pages back. It is `ENDED` only afterwards."""

    @abstractmethod
    def _wake(self) -> None:
        """There may be new work, free pages, or something to flush."""

    def _tokens(self, sequence: S) -> Sequence[int]:
        """A request's prompt and its answer so far. Only an engine that can have tiers needs this."""
        raise NotImplementedError

    def _cached_pages(self, sequence: S, limit: int) -> tuple[int, PageTables]:
        """Its hit within `limit` tokens, with the pages, also once it has ended. Only for tiers."""
        raise NotImplementedError

    def add(self, request: Request, committed: Committed | None = None) -> None:
        self._table.require_new(request.id)
        try:
            sequence = self._commit(committed) if committed else self._checked_sequence(request)
        except ValueError as error:
            self._table.add_output(Output(request.id, None, Finish.INVALID, error=str(error)))
        else:
            sequence.move_to(State.COMPILING if request.is_constrained else State.PREFILLING)
            (self._adopt if committed else self._enqueue)(sequence)
            self._table.sequences[request.id] = sequence
            if request.is_constrained:
                self._compiling[sequence] = asyncio.create_task(self._compile(sequence, request))
        self._wake()

    def prefill(self, job: PrefillJob, committed: Committed | None = None) -> None:
        self._table.require_new(job.id)
        try:
            sequence = self._commit(committed) if committed else self._checked_sequence(job)
        except ValueError as error:
            self._table.add_failure(job, JobFailure(str(error)))
        else:
            self._table.sequences[job.id] = sequence
            sequence.move_to(State.PREFILLING)
            (self._adopt if committed else self._enqueue)(sequence)
        self._wake()

    def cancel(self, id: str) -> None:
        self._table.drop_pending(id)
        if sequence := self._table.sequences.get(id):
            self._end(sequence)
            self._wake()

    def set_aside(self, id: str) -> None:
        if (sequence := self._table.sequences.get(id)) and sequence not in self._moving:
            self._moving.append(sequence)
            self._wake()

    def uncached(self, request: Request) -> int:
        try:
            self._looked_up = self._checked_sequence(request)
        except ValueError:
            return 0
        length = len(request.prompt) + len(request.generated) - 1
        return length - self._hit(self._looked_up, length)

    def job_hit(self, job: PrefillJob) -> int:
        try:
            self._looked_up = self._checked_sequence(job)
        except ValueError:
            return 0
        return self._hit(self._looked_up, len(job.prefix))

    async def reserve(self, owner: Request | PrefillJob, length: int | None = None) -> Reservation:
        sequence = self._checked_sequence(owner)
        sequence.load_length = length or 0
        if not self._fits(sequence):
            raise NoRoom(_NO_ROOM)
        sequence.move_to(State.RESERVING)
        sequence.granted = self._reserving[sequence] = asyncio.Event()
        self._enqueue(sequence)
        self._wake()
        try:
            await sequence.granted.wait()
        except asyncio.CancelledError:
            if sequence.state is not State.ENDED:
                self._end(sequence)
                self._wake()
            raise
        finally:
            del self._reserving[sequence]
        if sequence.reservation is None:
            raise NoRoom(_NO_ROOM)
        self._table.add_reserved(sequence)
        return sequence.reservation

    def quarantine(self, reservation: Reservation) -> None:
        sequence = self._table.reserved(reservation)
        sequence.move_to(State.QUARANTINED)
        self._quarantine(sequence)
        # One that waited would keep its source's share from handoffs that fit.
        for waiting in self._reserving:
            if waiting.state is State.RESERVING and not self._fits(waiting):
                self._end(waiting)
        self._wake()

    def refuse_oversized(self) -> None:
        for sequence in [each for each in self._table.sequences.values() if not self._fits(each)]:
            if sequence.job:
                self._fail_job(sequence, Busy(_NO_ROOM))
            else:
                self._fail(sequence, Finish.ERROR, _NO_ROOM)
            self._wake()

    def release(self, reservation: Reservation) -> None:
        self._end(self._table.pop_reserved(reservation))
        self._wake()

    def _checked_sequence(self, owner: Request | PrefillJob) -> S:
        """Raises `ValueError` for a request or a job that no worker could serve."""
        looked_up, self._looked_up = self._looked_up, None
        if looked_up and (looked_up.request or looked_up.job) is owner:
            return looked_up
        if isinstance(owner, PrefillJob):
            ids, length = owner.known_tokens, len(owner.prefix)
            if problem := token_problem(ids, length, self.max_length, self._vocab_size):
                raise ValueError(problem)
            return self._job_sequence(owner)
        if problem := request_problem(owner, self.max_length, self._vocab_size):
            raise ValueError(problem)
        return self._request_sequence(owner)

    def _commit(self, committed: Committed) -> S:
        sequence = self._table.pop_reserved(committed.reservation)
        sequence.cached_tokens = committed.cached_tokens
        return sequence

    async def _compile(self, sequence: S, request: Request) -> None:
        try:
            matcher = await self._matcher(request)
        except TimeoutError as error:
            self._fail(sequence, Finish.ERROR, str(error))
        except Exception as error:  # tokenizers and llguidance raise no narrower type
            self._fail(sequence, Finish.INVALID, str(error))
        else:
            del self._compiling[sequence]
            sequence.move_to(State.PREFILLING)
            self._constrain(sequence, matcher)
        self._wake()

    def _stop_compiling(self, sequence: S) -> None:
        if task := self._compiling.pop(sequence, None):
            task.cancel()

    def _deliver(self, sequence: S, output: Output) -> None:
        """Pass on a request's next output. One with a `finish` ends it."""
        assert sequence.request
        if output.token is not None:
            if not sequence.answered:
                self._announce(sequence)
                if sequence.admitted_at is not None:
                    output.admission = Admission({Stage.PREFILL: time.monotonic() - sequence.admitted_at})
            sequence.answered = True
            self._generated_tokens += not sequence.is_probe
            if sequence.cached_tokens:
                output.cached_tokens = min(sequence.cached_tokens, len(sequence.request.prompt))
                sequence.cached_tokens = 0
        self._table.add_output(output)
        if output.finish:
            self._end(sequence)

    def _doubt(self, sequence: S) -> None:
        """It may have read a damaged page, also in an earlier attempt. Only the router knows of those."""
        if sequence.request and (sequence.answered or sequence.request.generated):
            self._doubted.append(sequence)

    def _end_doubted(self) -> bool:
        """Call this before any of them can get another token. Returns whether it ended any."""
        doubted, self._doubted, ended = self._doubted, [], False
        for sequence in doubted:
            if sequence.state in (State.RESERVING, State.RESERVED):
                self._doubted.append(sequence)
            # One that is set aside was checked after its last token.
            elif sequence.state in (State.COMPILING, State.PREFILLING, State.DECODING):
                self._fail(sequence, Finish.DISCARD, _DAMAGED)
                ended = True
        return ended

    def _fail(self, sequence: S, finish: Finish, problem: str) -> None:
        """End a request or a job with an error, unless it has ended."""
        if sequence.job:
            self._fail_job(sequence, JobFailure(problem))
        elif sequence.state is not State.ENDED:
            self._deliver(sequence, Output(sequence.id, None, finish, error=problem))

    def _fail_job(self, sequence: S, failure: JobFailure) -> None:
        assert sequence.job
        if sequence.state is not State.ENDED:
            self._end(sequence)
            self._table.add_failure(sequence.job, failure)

    def _end(self, sequence: S) -> None:
        # A reservation is not in the table under its id, which a retry of its request may have taken.
        if self._table.sequences.get(sequence.id) is sequence:
            del self._table.sequences[sequence.id]
        self._stop_compiling(sequence)
        self._remove(sequence)
        if sequence.state is State.RESERVING and sequence.granted:
            sequence.granted.set()
        elif sequence.state in (State.PREFILLING, State.DECODING, State.SET_ASIDE):
            self._announce(sequence)
        sequence.move_to(State.ENDED)

    def _announce(self, sequence: S) -> None:
        """A prompt's pages are told of at its first token, since under load they go as soon as it ends."""
        request, job = sequence.request, sequence.job
        if not self.on_cached or sequence.is_probe or (request and request.prompt_logprobs is not None):
            return
        if request:
            prefix = Prefix(self._tokens(sequence), request.salt)
            # The same prompt again, its next message without this answer, and with it.
            lengths = [len(request.prompt) - 1, len(request.prompt), len(prefix) - 1]
        else:
            assert job
            prefix, lengths = Prefix(job.known_tokens, job.prefix.salt), [len(job.prefix)]
        self.on_cached(CachedSequence(sequence.id, prefix, lengths, partial(self._cached_pages, sequence)))
