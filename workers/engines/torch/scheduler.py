"""Decides what each step computes and who gets pages. No tensors, clocks or I/O.

Requests, jobs and claims wait in one line, by priority and then by turn, and each is admitted whole. A
running sequence that lacks a page preempts one that ranks behind it, or else stalls, and nothing behind it is
admitted until it has its page.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from transfer.pages.fair_queue import FairQueue
from transfer.pages.reservations import Committed, Reservation
from workers.engines.torch.paging import Paging
from workers.engines.torch.sequence import Claim, Entry, Sequence

_RANK = attrgetter("rank")


@dataclass
class Plan:
    work: dict[Sequence, int] = field(default_factory=dict)
    """Each sequence of the step, and the length up to which to compute it."""
    cached: list[Sequence] = field(default_factory=list)
    """Jobs that were found whole in the cache."""
    refused: list[Sequence] = field(default_factory=list)
    """Jobs that could only wait for this worker's own handoffs."""
    tokens: int = 0


class Scheduler:
    def __init__(self, paging: Paging, chunk_tokens: int, max_sequences: int) -> None:
        self._paging = paging
        self._chunk_tokens = chunk_tokens
        self._max_sequences = max_sequences
        self.running: list[Sequence] = []
        self.line: list[Claim | Sequence] = []
        self.preemptions = 0
        self._turns = FairQueue(fee=chunk_tokens)
        # By `id()`, since a request may have a quarantined reservation and a new one at once.
        self._reserved: dict[int, Claim] = {}
        self._quarantined: dict[int, Claim] = {}
        self._set_aside: list[Sequence] = []
        self._in_step: dict[Sequence, int] = {}
        self._removed_in_step: set[Sequence] = set()
        self._short_of_pages = False

    def enqueue(self, entry: Claim | Sequence) -> None:
        length = len(entry.prefix)
        entry.turn = self._turns.take(entry, entry.tenant, length - self._paging.hit(entry, length))
        if isinstance(entry, Sequence) and entry.is_job and self._paging.lend(entry, self._set_aside):
            # It needs no page and no step. In line, it might wait for handoffs that wait for it.
            insort(self.running, entry, key=_RANK)
        else:
            insort(self.line, entry, key=_RANK)

    def adopt(self, sequence: Sequence, committed: Committed) -> None:
        """Run a sequence on committed pages, in the place that its claim had."""
        sequence.turn = self._reserved.pop(id(committed.reservation)).turn
        sequence.cached_tokens = committed.cached_tokens
        self._paging.adopt(sequence, committed.reservation)
        insort(self.running, sequence, key=_RANK)

    def set_aside(self, sequence: Sequence) -> None:
        """Between steps: compute no more of a sequence, but keep its pages for jobs until it is removed."""
        (self.running if sequence in self.running else self.line).remove(sequence)
        self._set_aside.append(sequence)

    def remove(self, entry: Claim | Sequence) -> None:
        """Forget an entry. Pages that the step in progress touches are freed when it ends."""
        self._turns.forget(entry)
        if isinstance(entry, Sequence) and entry in self._set_aside:
            self._set_aside.remove(entry)
            self._paging.release(entry.tables)
        elif isinstance(entry, Sequence) and entry in self.running:
            self.running.remove(entry)
            if entry in self._in_step:
                self._removed_in_step.add(entry)
            else:
                self._paging.release(entry.tables)
        else:
            self.line.remove(entry)

    def quarantine(self, reservation: Reservation) -> None:
        self._quarantined[id(reservation)] = self._reserved.pop(id(reservation))
        for name, table in reservation.empty.items():
            self._paging.pools[name].quarantine(table.values())

    def release(self, reservation: Reservation) -> None:
        del (self._reserved if id(reservation) in self._reserved else self._quarantined)[id(reservation)]
        self._paging.release(reservation.empty)
        self._paging.release(reservation.hits)

    def grant(self) -> None:
        """Serve the claims at the head of the line. Safe during a step."""
        while self.line and not self._short_of_pages:
            if not (isinstance(head := self.line[0], Claim) and self._reserve(head)):
                return

    def plan(self) -> Plan:
        """Choose a step: a token for each decoding sequence, then chunks of prompts. `finish` follows."""
        plan = Plan(cached=[job for job in self.running if job.is_job and not job.remaining])
        self._short_of_pages = False
        for sequence in sorted(self.running, key=lambda sequence: sequence.remaining > 1):
            if sequence.remaining > 1:
                self._serve_line(plan, ahead_of=sequence)
            # An earlier one may have preempted it, which empties its tables.
            if sequence.tables:
                self._schedule(sequence, plan)
        self._serve_line(plan)
        if not plan.work and not plan.cached:
            self._unblock_jobs(plan)
        self._in_step = plan.work
        return plan

    def finish(self, *, computed: bool = True) -> None:
        """End the step. If it failed, its sequences must be removed next."""
        work, self._in_step = self._in_step, {}
        if computed:
            for sequence, end in work.items():
                self._paging.advance(sequence, end)
                self._turns.serve(sequence, len(sequence.prefix) - end)
        while self._removed_in_step:
            self._paging.release(self._removed_in_step.pop().tables)

    def _spare(self, entry: Entry) -> int:
        """A page for each sequence that will grow, so that an admission does not cause a preemption."""
        growing = sum(not sequence.is_job for sequence in self.running)
        return growing if isinstance(entry, Sequence) and entry.is_job else growing + len(self._reserved)

    def _serve_line(self, plan: Plan, ahead_of: Sequence | None = None) -> None:
        while self.line and not self._short_of_pages:
            head = self.line[0]
            if ahead_of and head.rank >= ahead_of.rank:
                return
            if not (self._admit(head, plan) if isinstance(head, Sequence) else self._reserve(head)):
                return

    def _reserve(self, claim: Claim) -> bool:
        if len(self.running) + len(self._reserved) >= self._max_sequences:
            return False
        claim.reservation = self._paging.reserve(claim, self._spare(claim))
        if claim.reservation is None:
            return False
        self._reserved[id(claim.reservation)] = claim
        self.line.remove(claim)
        self._turns.serve(claim)
        claim.on_grant()
        return True

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        budget = self._chunk_tokens - plan.tokens
        taken = len(self.running) + (0 if sequence.is_job else len(self._reserved))
        if not budget or taken >= self._max_sequences:
            return False
        if not self._paging.admit(sequence, budget, self._spare(sequence)):
            return False
        self.line.remove(sequence)
        insort(self.running, sequence, key=_RANK)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if sequence.is_job and not sequence.remaining:
            plan.cached.append(sequence)
        self._schedule(sequence, plan)
        return True

    def _schedule(self, sequence: Sequence, plan: Plan) -> None:
        tokens = min(sequence.remaining, self._chunk_tokens - plan.tokens)
        if not tokens:
            return
        while not self._paging.extend(sequence, sequence.computed + tokens):
            self._short_of_pages = True
            if not self._preempt_for(sequence, plan):
                return
        plan.work[sequence] = sequence.computed + tokens
        plan.tokens += tokens

    def _preempt_for(self, sequence: Sequence, plan: Plan) -> bool:
        for victim in reversed(self.running):
            if victim is sequence and not sequence.is_job:
                break
            if not victim.is_job and victim not in plan.work:
                self.running.remove(victim)
                self._paging.release(victim.tables)
                victim.tables, victim.computed = {}, 0
                insort(self.line, victim, key=_RANK)
                self.preemptions += 1
                return True
        return False

    def _unblock_jobs(self, plan: Plan) -> None:
        """Nothing can run. A job must not wait for our other handoffs, whose peers may be waiting for it."""
        stalled = [sequence for sequence in self.running if sequence.is_job]
        if stalled:
            # Leases that are being read will unpin their pages. A stalled job's own lease never would.
            if not self._paging.has_pins(besides=[job.tables for job in stalled]):
                plan.refused.append(stalled[-1])
        elif self._reserved or self._quarantined or self._set_aside:
            jobs = [entry for entry in self.line if isinstance(entry, Sequence) and entry.is_job]
            if not any(self._admit(job, plan) for job in jobs) and not self._paging.has_pins(besides=[]):
                plan.refused += jobs
