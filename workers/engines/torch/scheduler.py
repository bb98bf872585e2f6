"""Decides what each step computes and who gets pages. No tensors, clocks or I/O.

Requests, jobs and reservations wait in one queue, by priority and then fairly, and each is admitted whole. A
running sequence that lacks a page preempts one that ranks behind it, or else stalls, and nothing behind it is
admitted until it has its page.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from transfer.pages.fair_queue import FairQueue
from workers.engines.base.sequence import State
from workers.engines.torch.paging import Paging
from workers.engines.torch.sequence import PagedSequence

_RANK = attrgetter("rank")


@dataclass
class Schedule:
    ends: dict[PagedSequence, int] = field(default_factory=dict)
    """Each sequence of the step, and the length up to which to compute it."""
    cached: list[PagedSequence] = field(default_factory=list)
    """Jobs that were found whole in the cache."""
    refused: list[PagedSequence] = field(default_factory=list)
    """Jobs that could only wait for this worker's own handoffs."""
    tokens: int = 0


class Scheduler:
    def __init__(self, paging: Paging, chunk_tokens: int, max_sequences: int) -> None:
        self._paging = paging
        self._chunk_tokens = chunk_tokens
        self._max_sequences = max_sequences
        self.running: list[PagedSequence] = []
        self.waiting: list[PagedSequence] = []
        self.preemptions = 0
        self._fair_queue = FairQueue(fee=chunk_tokens)
        self._reserved: set[PagedSequence] = set()
        self._quarantined: set[PagedSequence] = set()
        self._set_aside: list[PagedSequence] = []
        self._in_step: dict[PagedSequence, int] = {}
        self._removed_in_step: list[PagedSequence] = []
        self._short_of_pages = False

    def enqueue(self, sequence: PagedSequence) -> None:
        length = len(sequence.prefix)
        uncached = length - self._paging.hit(sequence, length)
        sequence.finish_time = self._fair_queue.take(sequence, sequence.tenant, uncached)
        if sequence.job and self._paging.lend(sequence, self._set_aside):
            # It needs no page and no step. In the queue, it might wait for handoffs that wait for it.
            insort(self.running, sequence, key=_RANK)
        else:
            insort(self.waiting, sequence, key=_RANK)

    def adopt(self, sequence: PagedSequence) -> None:
        """Run a sequence on the pages of its reservation, which is committed."""
        assert sequence.reservation
        self._reserved.remove(sequence)
        self._paging.adopt(sequence, sequence.reservation)
        insort(self.running, sequence, key=_RANK)

    def set_aside(self, sequence: PagedSequence) -> None:
        """Between steps: compute no more of a sequence, but keep its pages for jobs until it is removed."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._set_aside.append(sequence)

    def holders(self) -> list[PagedSequence]:
        """The sequences whose pages may yet be used."""
        return [*self.running, *self._removed_in_step, *self._reserved, *self._set_aside]

    def restart(self, sequence: PagedSequence) -> None:
        """Outside its steps: take a sequence's pages. Unless it is set aside, it waits for new ones."""
        self._paging.release(sequence.tables)
        sequence.tables, sequence.computed, sequence.unchecked, sequence.spoiled = {}, 0, {}, False
        if sequence.state is not State.SET_ASIDE:
            self.running.remove(sequence)
            insort(self.waiting, sequence, key=_RANK)

    def quarantine(self, sequence: PagedSequence) -> None:
        assert sequence.reservation
        self._reserved.remove(sequence)
        self._quarantined.add(sequence)
        for name, table in sequence.reservation.empty.items():
            self._paging.pools[name].quarantine(table.values())

    def remove(self, sequence: PagedSequence) -> None:
        """Forget a sequence. Pages that the step in progress touches are freed when it ends."""
        self._fair_queue.forget(sequence)
        if sequence.state in (State.RESERVED, State.QUARANTINED):
            assert sequence.reservation
            (self._reserved if sequence.state is State.RESERVED else self._quarantined).remove(sequence)
            self._paging.release(sequence.reservation.empty)
            self._paging.release(sequence.reservation.hits)
        elif sequence.state is State.SET_ASIDE:
            self._set_aside.remove(sequence)
            self._paging.release(sequence.tables)
        elif sequence in self.running:
            self.running.remove(sequence)
            if sequence in self._in_step:
                self._removed_in_step.append(sequence)
            else:
                self._paging.release(sequence.tables)
        else:
            self.waiting.remove(sequence)

    def grant(self) -> None:
        """Make the reservations at the head of the queue. Safe during a step."""
        while self.waiting and not self._short_of_pages:
            if not ((head := self.waiting[0]).state is State.RESERVING and self._reserve(head)):
                return

    def schedule(self) -> Schedule:
        """Choose a step: a token for each decoding sequence, then chunks of prompts. `finish` follows."""
        schedule = Schedule(cached=[each for each in self.running if each.job and not each.remaining])
        self._short_of_pages = False
        for sequence in sorted(self.running, key=lambda sequence: sequence.remaining > 1):
            if sequence.remaining > 1:
                self._serve_waiting(schedule, ahead_of=sequence)
            # An earlier one may have preempted it, which empties its tables.
            if sequence.tables:
                self._add_chunk(sequence, schedule)
        self._serve_waiting(schedule)
        if not schedule.ends and not schedule.cached:
            self._unblock_jobs(schedule)
        self._in_step = schedule.ends
        return schedule

    def finish(self, *, computed: bool = True) -> None:
        """End the step. If it failed, its sequences must be removed next."""
        ends, self._in_step = self._in_step, {}
        if computed:
            for sequence, end in ends.items():
                if not sequence.spoiled:
                    self._paging.advance(sequence, end)
                    self._fair_queue.serve(sequence, len(sequence.prefix) - end)
        while self._removed_in_step:
            self._paging.release(self._removed_in_step.pop().tables)

    def _spare(self, sequence: PagedSequence) -> int:
        """A page for each sequence that will grow, so that an admission does not cause a preemption."""
        growing = sum(not other.job for other in self.running)
        return growing if sequence.job else growing + len(self._reserved)

    def _serve_waiting(self, schedule: Schedule, ahead_of: PagedSequence | None = None) -> None:
        while self.waiting and not self._short_of_pages:
            head = self.waiting[0]
            if ahead_of and head.rank >= ahead_of.rank:
                return
            if not (self._reserve(head) if head.state is State.RESERVING else self._admit(head, schedule)):
                return

    def _reserve(self, sequence: PagedSequence) -> bool:
        if len(self.running) + len(self._reserved) >= self._max_sequences:
            return False
        if (reservation := self._paging.reserve(sequence, self._spare(sequence))) is None:
            return False
        self._reserved.add(sequence)
        self.waiting.remove(sequence)
        self._fair_queue.serve(sequence)
        sequence.grant(reservation)
        return True

    def _admit(self, sequence: PagedSequence, schedule: Schedule) -> bool:
        budget = self._chunk_tokens - schedule.tokens
        taken = len(self.running) + (0 if sequence.job else len(self._reserved))
        if not budget or taken >= self._max_sequences:
            return False
        if not self._paging.admit(sequence, budget, self._spare(sequence)):
            return False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if sequence.job and not sequence.remaining:
            schedule.cached.append(sequence)
        self._add_chunk(sequence, schedule)
        return True

    def _add_chunk(self, sequence: PagedSequence, schedule: Schedule) -> None:
        tokens = min(sequence.remaining, self._chunk_tokens - schedule.tokens)
        if not tokens:
            return
        while not self._paging.extend(sequence, sequence.computed + tokens):
            self._short_of_pages = True
            if not self._preempt_for(sequence, schedule):
                return
        schedule.ends[sequence] = sequence.computed + tokens
        schedule.tokens += tokens

    def _preempt_for(self, sequence: PagedSequence, schedule: Schedule) -> bool:
        # A job's lease pins its pages, so preempting it would free none.
        for victim in reversed(self.running):
            if victim is sequence and not sequence.job:
                break
            if not victim.job and victim not in schedule.ends:
                self.restart(victim)
                self.preemptions += 1
                return True
        return False

    def _unblock_jobs(self, schedule: Schedule) -> None:
        """Nothing can run. A job must not wait for our other handoffs, whose peers may be waiting for it."""
        stalled = [sequence for sequence in self.running if sequence.job]
        if stalled:
            # Leases that are being read will unpin their pages. A stalled job's own lease never would.
            if not self._paging.has_pins(besides=[job.tables for job in stalled]):
                schedule.refused.append(stalled[-1])
        elif self._reserved or self._quarantined or self._set_aside:
            jobs = [sequence for sequence in self.waiting if sequence.job]
            if not any(self._admit(job, schedule) for job in jobs) and not self._paging.has_pins(besides=[]):
                schedule.refused += jobs
