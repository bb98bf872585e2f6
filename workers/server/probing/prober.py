"""When a worker probes itself, and what it concludes."""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum

from prometheus_client import CollectorRegistry, Counter

from transfer.rpc.tasks import Tasks
from workers.api import wire
from workers.api.status import Introduction, role_of
from workers.server.probing.answers import PROBES, Answer, distance, is_broken, probe
from workers.server.probing.rounding import Rounding
from workers.server.probing.runner import ProbeRunner
from workers.server.probing.vote import Voter, majority_against, opponents

log = logging.getLogger(__name__)

REPEATS = 3
"""How often in a row a worker must differ before it takes the blame."""
_REPEATS_A_PERIOD = 60
RESTART_DELAY_SECONDS = 5.0
"""Routers must hear the verdict first. They would take a death for harmless, and resume wrong answers."""


class Check(StrEnum):
    OWN = "own"
    HANDOFF = "handoff"
    PEERS = "peers"


class Outcome(StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    BROKEN = "broken"
    UNANSWERED = "unanswered"


class Prober:
    """A worker blames only itself, and only on evidence that it is the one that is wrong."""

    def __init__(
        self,
        worker_id: str,
        runner: ProbeRunner,
        max_length: int,
        rounding: Rounding,
        period: float,
        registry: CollectorRegistry,
    ) -> None:
        self.health_problem: str | None = None
        self.delays_restart = False
        self.on_wrong: Callable[[], None] = lambda: None
        self.first_answers: Sequence[bytes] = ()
        """For peers. Empty until every probe has one."""
        self.runner = runner
        self._id, self._rounding, self._period = worker_id, rounding, period
        self._probes = [probe(number, max_length) for number in range(PROBES)]
        self._first: dict[int, Answer] = {}
        self._sources: Sequence[str] = ()
        self._sinks = 0
        self._has_sources = asyncio.Event()
        self._opponents: list[str] = []
        self._lost_votes = 0
        self._tasks = Tasks()
        self._outcomes = Counter(
            "baton_probes",
            "Comparisons of a worker's answer to a fixed probe.",
            ["check", "outcome"],
            registry=registry,
        )
        # An alert sees the first event only if its series was there before, at zero.
        for labels in itertools.product(Check, Outcome):
            self._outcomes.labels(*labels)

    def start(self) -> asyncio.Task[None]:
        """Returns the task that takes the first answers."""
        return self._tasks.spawn(self._start())

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _start(self) -> None:
        if self.runner.needs_handoff:
            # With no answers of its own, it can neither vote nor blame itself. A difference raises an alert.
            self._tasks.spawn(self._keep_probing_handoffs())
            return
        for number in range(PROBES):
            if await self._compare(number) is Outcome.UNANSWERED:
                break
        self._tasks.spawn(self._keep_probing())
        self._tasks.spawn(self._keep_probing_handoffs())

    async def _keep_probing(self) -> None:
        for number in itertools.cycle(range(PROBES)):
            await asyncio.sleep(self._period)
            if await self._is_wrong(number):
                self._blame(f"its answers to probes differ from its first ones, {REPEATS} times in a row")
                return

    async def _keep_probing_handoffs(self) -> None:
        """Either end may be behind a difference, so this blames neither. Each has its own probes."""
        await self._has_sources.wait()
        for turn in itertools.count():
            if self._sources and not self.health_problem:
                await self._compare(turn % PROBES, self._sources[turn % len(self._sources)])
            # However many sinks there are, a source is asked about once in two periods.
            await asyncio.sleep(2 * self._period * math.ceil((self._sinks or 1) / (len(self._sources) or 1)))

    def meet(self, introduction: Introduction) -> None:
        """Take a router's word on the workers of this one's fingerprint."""
        self._sources, self._sinks = introduction.sources, introduction.sinks
        if self.runner.needs_handoff:
            self._adopt_first_answers(introduction)
        if not self.first_answers or self.health_problem:
            return
        # A handoff covers all but a prompt's last token.
        if self._sources and len(self._probes[0].prompt) > 1:
            self._has_sources.set()
        me = Voter(self._id, role_of(self._id), [self._first[number] for number in range(PROBES)])
        voters = [
            Voter(peer.id, role_of(peer.id), list(map(wire.decode_answer, peer.first_answers)))
            for peer in introduction.peers
            if peer.id != self._id
        ]
        if voters := [voter for voter in voters if _probe_ids(voter) == _probe_ids(me)]:
            self._vote(me, voters)

    def _adopt_first_answers(self, introduction: Introduction) -> None:
        """From now on, a prefill worker's first answers stand for this worker's own."""
        ids = [each.id for each in self._probes]
        for peer in introduction.peers:
            answers = list(map(wire.decode_answer, peer.first_answers))
            if self._sources and [answer[0].request_id for answer in answers] == ids:
                self._first = dict(enumerate(answers))
                self._has_sources.set()
                return

    def _vote(self, me: Voter, peers: Sequence[Voter]) -> None:
        tolerance = self._rounding.tolerance
        against = sorted(peer.id for peer in opponents(me, peers, tolerance))
        if 2 * len(against) <= len(peers):
            against = []
        self._outcomes.labels(Check.PEERS, Outcome.DIFFERENT if against else Outcome.SAME).inc()
        if against and against != self._opponents:
            log.warning("worker %s answers probes differently from %s", self._id, ", ".join(against))
        self._opponents = against
        is_evidence = self._rounding is not Rounding.UNKNOWN or all(map(is_broken, me.answers))
        majority = majority_against(me, peers, tolerance) if against and is_evidence else []
        self._lost_votes = self._lost_votes + 1 if majority else 0
        if self._lost_votes >= REPEATS:
            names = ", ".join(sorted(peer.id for peer in majority))
            self._blame(f"its answers to probes differ from those on which {names} agree")

    async def _is_wrong(self, suspect: int) -> bool:
        """Where the batch changes the rounding, one prompt may hold a near-tie, so all must differ."""
        others = [number for number in range(PROBES) if number != suspect]
        for number in [suspect] if self._rounding is Rounding.NONE else [suspect, *others]:
            for _ in range(REPEATS):
                if not self._is_evidence(number, await self._compare(number)):
                    return False
                await asyncio.sleep(self._period / _REPEATS_A_PERIOD)
        return True

    def _is_evidence(self, number: int, outcome: Outcome) -> bool:
        if outcome is Outcome.BROKEN:
            # If it never had an answer, the model itself may have none: then every worker would go.
            return not is_broken(self._first[number])
        return outcome is Outcome.DIFFERENT and self._rounding is not Rounding.UNKNOWN

    async def _compare(self, number: int, source: str | None = None) -> Outcome:
        request = self._probes[number]
        if source:
            request = replace(request, id=f"{request.id}-handoff")
        answer = await self.runner.answer(request, source)
        if answer and not source and (number not in self._first or is_broken(self._first[number])):
            self._keep_first(number, answer)
        where = f"worker {self._id}, with pages from {source}," if source else f"worker {self._id}"
        if not answer:
            outcome = Outcome.UNANSWERED
        elif is_broken(answer):
            outcome = Outcome.BROKEN
            log.warning("%s answers probe %d with logits that are not finite", where, number)
        elif (apart := distance(answer, self._first[number])) > self._rounding.tolerance:
            outcome = Outcome.DIFFERENT
            log.warning("%s answers probe %d with a logprob %.3g from its first", where, number, apart)
        else:
            outcome = Outcome.SAME
        self._outcomes.labels(Check.HANDOFF if source else Check.OWN, outcome).inc()
        return outcome

    def _keep_first(self, number: int, answer: Answer) -> None:
        self._first[number] = answer
        if len(self._first) == PROBES:
            self.first_answers = tuple(wire.encode_answer(self._first[each]) for each in range(PROBES))

    def _blame(self, problem: str) -> None:
        self.health_problem = f"it computes wrongly: {problem}"
        log.warning("worker %s leaves service, since %s", self._id, self.health_problem)
        self.delays_restart = True
        self.on_wrong()
        asyncio.get_running_loop().call_later(RESTART_DELAY_SECONDS, self._allow_restart)

    def _allow_restart(self) -> None:
        self.delays_restart = False


def _probe_ids(voter: Voter) -> list[str]:
    return [answer[0].request_id for answer in voter.answers]
