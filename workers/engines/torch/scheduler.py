"""Decides what each step computes and who gets pages. No tensors, clocks or I/O.

Requests, jobs and reservations wait in one fair queue, and each is admitted whole. A running sequence that
lacks a page preempts one that ranks behind it, or else stalls, and nothing behind it is admitted until it has
its page. One that cannot fit beside the quarantined pages holds nothing and is passed over. A probe
passes the queue and needs no place under `max_sequences`, but it does need free pages. An answer that began
on another worker goes first. A reservation takes no place until its pages have come.
"""

from bisect import insort
from dataclasses import dataclass, field
from itertools import chain, takewhile
from operator import attrgetter

from transfer.pages.fair_queue import FairQueue
from workers.engines.base.sequence import State
from workers.engines.torch.paging import Paging, most_pages
from workers.engines.torch.sequence import PagedSequence

SCORED_TOKENS = 256
"""The most prompt tokens that a step scores. Each takes a row of logits."""
_RANK = attrgetter("finish_time")


@dataclass
class Schedule:
    ends: dict[PagedSequence, int] = field(default_factory=dict)
    """Each sequence of the step, and the length up to which to compute it."""
    admitted: list[PagedSequence] = field(default_factory=list)
    """Those that begin to be computed."""
    cached: list[PagedSequence] = field(default_factory=list)
    """Jobs that were found whole in the cache."""
    refused: list[PagedSequence] = field(default_factory=list)
    """Jobs that could only wait for this worker's own handoffs."""
    budget: int = 0
    """The tokens that the step may still take."""
    scoring_budget: int = SCORED_TOKENS


class Scheduler:
    def __init__(self, paging: Paging, chunk_tokens: int, max_sequences: int) -> None:
        self._paging = paging
        self._chunk_tokens = chunk_tokens
        self._max_sequences = max_sequences
        self.running: list[PagedSequence] = []
        self.waiting: list[PagedSequence] = []
        self.unplaced: set[PagedSequence] = set()
        """Those in `running` whose handoff was committed while all places were taken."""
        self.preemptions = 0
        self._fair_queue: FairQueue[PagedSequence] = FairQueue(fee=chunk_tokens)
        self._reserved: set[PagedSequence] = set()
        self._quarantined: set[PagedSequence] = set()
        self._set_aside: list[PagedSequence] = []
        self._probes: list[PagedSequence] = []
        self._in_step: dict[PagedSequence, int] = {}
        self._removed_in_step: list[PagedSequence] = []
        self._short_of_pages = False

    def enqueue(self, sequence: PagedSequence) -> None:
        if sequence.is_probe:
            self._probes.append(sequence)
        length = len(sequence.prefix)
        uncached = length - max(self._paging.hit(sequence, length), sequence.load_length)
        finish_times = {sequence: 0}
        if not (sequence.request and sequence.request.generated):
            finish_times = self._fair_queue.take(sequence, sequence.tenant, uncached, sequence.priority)
        for each, finish_time in finish_times.items():
            each.finish_time = finish_time
        if len(finish_times) > 1:
            self.running.sort(key=_RANK)
            self.waiting.sort(key=_RANK)
        if sequence.job and not sequence.load_length and self._paging.lend(sequence, self._set_aside):
            # It needs no page and no step. In the queue, it might wait for handoffs that wait for it.
            insort(self.running, sequence, key=_RANK)
        else:
            insort(self.waiting, sequence, key=_RANK)

    def adopt(self, sequence: PagedSequence) -> None:
        """Run a sequence on the pages of its reservation, which is committed."""
        assert sequence.reservation
        self._reserved.remove(sequence)
        self._paging.adopt(sequence, sequence.reservation)
        if not sequence.is_probe and (self.unplaced or not self._free_places):
            self.unplaced.add(sequence)
        insort(self.running, sequence, key=_RANK)

    def set_aside(self, sequence: PagedSequence) -> None:
        """Between steps: compute no more of a sequence, but keep its pages for jobs until it is removed."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.unplaced.discard(sequence)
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
            self.unplaced.discard(sequence)
            insort(self.waiting, sequence, key=_RANK)

    def quarantine(self, sequence: PagedSequence) -> None:
        assert sequence.reservation
        self._reserved.remove(sequence)
        self._quarantined.add(sequence)
        for name, table in sequence.reservation.empty.items():
            self._paging.pools[name].quarantine(table.values())
        # No read writes to these.
        self._paging.release(sequence.reservation.hits)

    def fits(self, sequence: PagedSequence) -> bool:
        """Whether it could have all of its pages while the quarantine lasts."""
        if not self._quarantined:
            return True
        lost = [each.reservation.empty for each in self._quarantined if each.reservation]
        return all(
            most_pages(plane, len(sequence.prefix), self._chunk_tokens)
            <= self._paging.pools[plane.name].size - sum(len(tables[plane.name]) for tables in lost)
            for plane in self._paging.layout.planes
        )

    def remove(self, sequence: PagedSequence) -> None:
        """Forget a sequence. Pages that the step in progress touches are freed when it ends."""
        self._fair_queue.forget(sequence)
        self.unplaced.discard(sequence)
        if sequence.is_probe:
            self._probes.remove(sequence)
        if sequence.state in (State.RESERVED, State.QUARANTINED):
            assert sequence.reservation
            (self._reserved if sequence.state is State.RESERVED else self._quarantined).remove(sequence)
            self._paging.release(sequence.reservation.empty)
            if sequence.state is State.RESERVED:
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
        while head := self._head():
            if not (head.state is State.RESERVING and self._reserve(head)):
                return

    def schedule(self) -> Schedule:
        """Choose a step: a token for each decoding sequence, then chunks of prompts. `finish` follows."""
        schedule = Schedule(cached=[each for each in self.running if each.job and not each.remaining])
        self.unplaced.difference_update(
            [each for each in self.running if each in self.unplaced][: self._free_places]
        )
        placed = [each for each in self.running if each not in self.unplaced]
        # Each decoding sequence gets its token, even where there are more of them than a chunk has.
        decoding = sum(each.remaining == 1 for each in placed)
        schedule.budget = min(self._chunk_tokens + decoding, max(self._chunk_tokens, self._max_sequences))
        order = sorted(placed, key=lambda sequence: (not sequence.is_probe, sequence.remaining > 1))
        if self._probes and not self._short_of_pages:
            self._serve_probes(schedule)
        self._short_of_pages = False
        for sequence in order:
            if sequence.remaining > 1 and not sequence.is_probe:
                self._serve_waiting(schedule, ahead_of=sequence)
            # An earlier one may have preempted it, which empties its tables.
            if sequence.tables:
                self._add_chunk(sequence, schedule)
        self._serve_waiting(schedule)
        if not schedule.ends and not schedule.cached:
            self._unblock_jobs(schedule)
        self._in_step = schedule.ends
        return schedule

    def add_drafts(self, sequence: PagedSequence, count: int) -> bool:
        """Move a sequence's end in the schedule on by `count` drafts, if there are pages to spare."""
        end = self._in_step[sequence] + count
        if self._short_of_pages or not self._paging.extend(sequence, end):
            return False
        self._in_step[sequence] = end
        return True

    def finish(self, *, computed: bool = True) -> None:
        """End the step. If it failed, its sequences must be removed next.

        The drafts that were accepted must be in their sequences' prefixes by now. The others are dropped.
        """
        ends, self._in_step = self._in_step, {}
        if computed:
            for sequence, written in ends.items():
                if not sequence.spoiled:
                    end = min(written, len(sequence.prefix))
                    self._paging.advance(sequence, end)
                    if end < written:
                        self._paging.retract(sequence, written)
                    self._fair_queue.serve(sequence, len(sequence.prefix) - end)
        while self._removed_in_step:
            self._paging.release(self._removed_in_step.pop().tables)

    @property
    def _free_places(self) -> int:
        return max(0, self._max_sequences - len(self.running) + len(self.unplaced))

    def _head(self) -> PagedSequence | None:
        return None if self._short_of_pages else next(filter(self.fits, self.waiting), None)

    def _spare(self, sequence: PagedSequence) -> int:
        """A page for each sequence that will grow, so that an admission does not cause a preemption."""
        growing = sum(not other.job for other in self.running)
        return growing if sequence.job else growing + len(self._reserved)

    def _serve_waiting(self, schedule: Schedule, ahead_of: PagedSequence | None = None) -> None:
        while head := self._head():
            if ahead_of and head.finish_time >= ahead_of.finish_time:
                return
            if not self._serve(head, schedule):
                return

    def _serve_probes(self, schedule: Schedule) -> None:
        for probe in [each for each in self._probes if each in self.waiting]:
            self._serve(probe, schedule)

    def _serve(self, waiting: PagedSequence, schedule: Schedule) -> bool:
        return self._reserve(waiting) if waiting.state is State.RESERVING else self._admit(waiting, schedule)

    def _reserve(self, sequence: PagedSequence) -> bool:
        if (reservation := self._paging.reserve(sequence, self._spare(sequence), self._chunk_tokens)) is None:
            return False
        self._reserved.add(sequence)
        self.waiting.remove(sequence)
        self._fair_queue.serve(sequence, sequence.load_length and len(sequence.prefix) - reservation.length)
        sequence.grant(reservation)
        return True

    def _admit(self, sequence: PagedSequence, schedule: Schedule) -> bool:
        budget = min(self._chunk_tokens, schedule.budget)
        if not budget or not (self._free_places or sequence.is_probe):
            return False
        if not self._paging.admit(sequence, budget, self._spare(sequence)):
            return False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            schedule.admitted.append(sequence)
        if sequence.job and not sequence.remaining:
            schedule.cached.append(sequence)
        self._add_chunk(sequence, schedule)
        return True

    def _add_chunk(self, sequence: PagedSequence, schedule: Schedule) -> None:
        tokens = min(sequence.remaining, self._chunk_tokens, schedule.budget)
        if scores := sequence.scores_prompt:
            tokens = min(tokens, schedule.scoring_budget)
        if not tokens:
            return
        while not self._paging.extend(sequence, sequence.computed + tokens):
            if not (sequence.job or self.fits(sequence)):
                self.restart(sequence)
                self.preemptions += 1
                return
            self._short_of_pages = True
            if not self._preempt_for(sequence, schedule):
                return
        schedule.ends[sequence] = sequence.computed + tokens
        schedule.budget -= tokens
        schedule.scoring_budget -= tokens * scores

    def _preempt_for(self, sequence: PagedSequence, schedule: Schedule) -> bool:
        # A job's lease pins its pages, so preempting it would free none.
        behind = takewhile(lambda other: other is not sequence or sequence.job, reversed(self.running))
        # One without a place may rank ahead, but it could not run before this one has ended.
        for victim in chain((other for other in reversed(self.running) if other in self.unplaced), behind):
            if not victim.job and victim not in schedule.ends:
                self.restart(victim)
                self.preemptions += 1
                return True
        return False

    def _unblock_jobs(self, schedule: Schedule) -> None:
        """Nothing can run. A job must not wait for our other handoffs, whose peers may be waiting for it."""
        if any(each.load_length for each in self._reserved):
            return
        stalled = [sequence for sequence in self.running if sequence.job]
        if stalled:
            # Leases that are being read will unpin their pages. A stalled job's own lease never would.
            if not self._paging.has_pins(besides=[job.tables for job in stalled]):
                schedule.refused.append(stalled[-1])
        elif self._reserved or self._quarantined or self._set_aside:
            jobs = [sequence for sequence in self.waiting if sequence.job]
            if not any(self._serve(job, schedule) for job in jobs) and not self._paging.has_pins(besides=[]):
                schedule.refused += jobs
