"""The runs of a check, arranged so that no prefix cache can hide a fault.

A prompt that the server has cached moves no pages, and a page that was damaged under load may be served again
later. So each conversation has a `cache_salt` of its own, and each check has prompts of its own.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.tools.client.answer import Answer, Json
from orchestrator.tools.client.capabilities import Capabilities, prose, said
from orchestrator.tools.client.streaming import CHAT, Client, Target, Unusable, at_once, connect
from orchestrator.tools.terminal import Stage
from orchestrator.tools.verify.judge import Problem, chance_of, compare, new_problems, problems
from orchestrator.tools.verify.probes import TOOLS, Probe, called, make_probes
from orchestrator.tools.verify.report import Report, finding

_LOGPROBS = {"logprobs": True, "top_logprobs": 5}
_FALSE_ALARM = 0.001


@dataclass(frozen=True)
class Plan:
    concurrency: int
    probes: int
    rounds: int
    context: int
    max_tokens: int
    tolerance: float
    evict_tokens: int


@dataclass(frozen=True)
class Session:
    """A probe under a name. Sessions with the same name send the same prompts."""

    probe: Probe
    name: str
    answers: list[Answer] = field(default_factory=list)


async def check(target: Target, plan: Plan, stage: Stage, chance: random.Random) -> Report:
    async with connect(target) as client:
        return await _Check(client, plan, stage, chance).run()


class _Check:
    def __init__(self, client: Client, plan: Plan, stage: Stage, chance: random.Random) -> None:
        self._client, self._plan, self._stage, self._chance = client, plan, stage, chance
        self._capabilities = Capabilities(client, CHAT)
        self._report = Report(client.base, client.model, plan.concurrency)
        self._text_fields: Json = {}
        self._tool_fields: Json | None = None
        self._replays_reasoning = True
        self._words = 0

    async def run(self) -> Report:
        await self._meet()
        plan, report = self._plan, self._report
        probes = make_probes(self._chance, plan.probes, self._words, tools=self._tool_fields is not None)
        quiet = await self._hold("Alone", [Session(probe, self._name()) for probe in probes])
        self._grade(quiet)
        count = max(plan.probes, plan.concurrency) * plan.rounds
        originals = list(itertools.islice(itertools.cycle(quiet), count))
        loaded = await self._hold("Under load", originals, plan.concurrency)
        self._compare(originals, loaded)
        answers = list(_answers(loaded))
        if busy := sum(answer.busy for answer in answers):
            if busy == len(answers):
                raise Unusable(
                    f"{report.url} refused all of the load. Lower --concurrency or raise --timeout."
                )
            report.notes.append(f"{busy} requests were still refused as too busy when their time ran out.")
        await self._weigh(originals, loaded)
        if not report.faults and not _computed_anew(loaded):
            await self._load_first(originals)
        return report

    async def _meet(self) -> None:
        capabilities, notes = self._capabilities, self._report.notes
        if (answer := await capabilities.greet()).error:
            raise self._client.refusal(answer.status, answer.error)
        await capabilities.adopt({"stream_options": {"include_usage": True}})
        if not await capabilities.adopt({"temperature": 0}):
            notes.append("The server refuses temperature 0, so its answers may differ by chance.")
        await capabilities.adopt({"cache_salt": self._name()})
        await capabilities.measure_words()
        room = (self._client.max_length or 1 << 30) // 2
        self._words = capabilities.words(min(self._plan.context, room))
        self._plan = replace(self._plan, max_tokens=min(self._plan.max_tokens, max(room // 2, 1)))
        if await capabilities.accepts({"tools": TOOLS}):
            # Some servers take tools or logprobs, but not both at once.
            both = await capabilities.accepts({"tools": TOOLS, **_LOGPROBS})
            self._tool_fields = {"tools": TOOLS, **(_LOGPROBS if both else {})}
            history = [*said(CHAT, "Hello.")["messages"], *called(1, "read_file", {"path": "a"}, "Empty.")]
            self._replays_reasoning = await capabilities.accepts({"tools": TOOLS, "messages": history})
        else:
            notes.append("The server refuses tools, so no tool call was checked.")
        self._text_fields = _LOGPROBS if await capabilities.accepts(_LOGPROBS) else {}

    async def _load_first(self, originals: list[Session]) -> None:
        """For a server whose cache may have answered the loaded run: new prompts, under load before alone."""
        plan, report = self._plan, self._report
        report.notes.append(
            "The server's cache may have held the prompts, so new ones were also run under load."
        )
        twins = await self._hold("Under load, new prompts", self._renamed(originals), plan.concurrency)
        pairs = enumerate(zip(originals, twins, strict=True))
        again = [twin for index, (original, twin) in pairs if index < plan.probes or _worse(original, twin)]
        await self._evict()
        alone = await self._hold("Those, alone", again)
        self._compare(alone, again)
        await self._weigh(originals, twins)
        if not report.faults and not _computed_anew(alone):
            report.notes.append(
                "Rare damage that stays in the cache can go unseen. --evict-tokens empties the cache."
            )

    async def _weigh(self, originals: list[Session], loaded: list[Session]) -> None:
        """Judge the wrong answers that may be the model's own: its mistakes do not grow with load."""
        report, count = self._report, len(loaded)
        if report.faults or not (failed := _failures(originals, loaded)):
            return
        if chance_of(failed, 0, count) > _FALSE_ALARM:
            report.notes.append(
                f"{failed} of {count} conversations went wrong under load: too few to rule out chance."
            )
            return
        mistakes = _failures(originals, await self._hold("Alone, new prompts", self._renamed(originals)))
        report.notes.append(f"Of {count} conversations, {failed} went wrong under load and {mistakes} alone.")
        if chance_of(failed, mistakes, count) <= _FALSE_ALARM:
            for original, session in zip(originals, loaded, strict=True):
                for turn, problem in _worse(original, session):
                    self._blame(original, session, turn, problem)

    async def _evict(self) -> None:
        """Push the loaded run's pages out of the server's cache."""
        if not self._plan.evict_tokens:
            return
        count = math.ceil(self._capabilities.words(self._plan.evict_tokens) / self._words)
        step = self._stage("Emptying the cache", count)

        async def fill(_: int) -> None:
            text = f"{self._name()} {prose(self._chance, self._words)}"
            await self._client.ask(CHAT, self._capabilities.body(1) | said(CHAT, text))
            step()

        await at_once(self._plan.concurrency, fill, range(count))

    async def _hold(self, title: str, sessions: Sequence[Session], concurrency: int = 1) -> list[Session]:
        """Each session, held anew. A server that does not even serve one at a time ends the check."""
        step = self._stage(title, sum(len(session.probe.turns) for session in sessions))
        return await at_once(
            concurrency, lambda session: self._converse(session, step, concurrency == 1), sessions
        )

    async def _converse(self, session: Session, step: Callable[[], None], alone: bool) -> Session:
        probe, held = session.probe, replace(session, answers=[])
        body = self._capabilities.body(self._plan.max_tokens)
        body |= (probe.uses_tools and self._tool_fields) or self._text_fields
        if "cache_salt" in body:
            body["cache_salt"] = self._name()
        for turn in range(len(probe.turns)):
            messages = probe.history(turn, session.name)
            if not self._replays_reasoning:
                messages = [
                    {key: each[key] for key in each if key != "reasoning_content"} for each in messages
                ]
            answer = await self._client.ask(CHAT, body | {"messages": messages})
            if alone and (answer.busy or answer.status in (None, 401, 403)):
                raise self._client.refusal(answer.status, answer.error)
            held.answers.append(answer)
            step()
        return held

    def _grade(self, quiet: list[Session]) -> None:
        answers = list(_answers(quiet))
        if all(answer.error and not answer.scored for answer in answers):
            raise self._client.refusal(answers[0].status, answers[0].error)
        if not any(answer.scored for answer in answers):
            self._report.notes.append(
                "The server gives no logprobs, so an answer counts only if it turns wrong."
            )
        self._report.quiet_answers = len(answers)
        self._report.quiet_failures = [
            finding(session.probe.name, turn, problem, answer)
            for session in quiet
            for turn, answer in enumerate(session.answers)
            for problem in problems(session.probe.turns[turn], answer)
        ]

    def _compare(self, quiet: list[Session], loaded: list[Session]) -> None:
        for alone, busy in zip(quiet, loaded, strict=True):
            for index, turn in enumerate(alone.probe.turns):
                comparison = compare(turn, alone.answers[index], busy.answers[index], self._plan.tolerance)
                self._report.count(comparison)
                for problem in comparison.faults:
                    self._blame(alone, busy, index, problem)

    def _blame(self, alone: Session, loaded: Session, turn: int, problem: Problem) -> None:
        answers = alone.answers[turn], loaded.answers[turn]
        self._report.faults.append(finding(alone.probe.name, turn, problem, *answers))

    def _renamed(self, sessions: list[Session]) -> list[Session]:
        return [Session(session.probe, self._name()) for session in sessions]

    def _name(self) -> str:
        return f"{self._chance.getrandbits(48):012x}"


def _answers(sessions: list[Session]) -> Iterable[Answer]:
    return (answer for session in sessions for answer in session.answers)


def _worse(quiet: Session, other: Session) -> list[tuple[int, Problem]]:
    return [
        (index, problem)
        for index, turn in enumerate(quiet.probe.turns)
        for problem in new_problems(turn, quiet.answers[index], other.answers[index])
    ]


def _failures(quiet: list[Session], others: list[Session]) -> int:
    return sum(bool(_worse(*pair)) for pair in zip(quiet, others, strict=True))


def _computed_anew(sessions: list[Session]) -> bool:
    """Whether the server's own counts show that its cache did not hold these conversations beforehand."""
    # A server that never counts a hit, not even in a later turn, may just not be counting.
    counts_hits = any(answer.cached_tokens for answer in _answers(sessions))
    openings = [session.answers[0] for session in sessions]
    hits = sum((answer.cached_tokens or 0) * 2 > (answer.prompt_tokens or 0) for answer in openings)
    return counts_hits and hits * 10 <= len(openings)
