"""The runs of a check, arranged so that no prefix cache can hide a fault.

A prompt that the server has cached moves no pages, and a page that was damaged under load may be served again
later. So each conversation has a `cache_salt` of its own, and each check has prompts of its own.
"""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.tools.client.answer import Answer, Json
from orchestrator.tools.client.capabilities import Capabilities, prose, said
from orchestrator.tools.client.streaming import CHAT, Client, Target, Unusable, at_once, connect
from orchestrator.tools.terminal import Stage
from orchestrator.tools.verify.conversations import TOOLS, Conversation, called, make_conversations
from orchestrator.tools.verify.judge import Problem, chance_of, compare, new_problems, problems
from orchestrator.tools.verify.report import Report, failed_turn

_LOGPROBS = {"logprobs": True, "top_logprobs": 5}
_FALSE_ALARM = 0.001
_INCOMPLETE = ("lost context", "bad tool call")


@dataclass(frozen=True)
class VerifyOptions:
    concurrency: int
    conversations: int
    rounds: int
    context: int
    max_tokens: int
    tolerance: float
    evict_tokens: int

    @property
    def loaded(self) -> int:
        """How many conversations run under load."""
        return max(self.conversations, self.concurrency) * self.rounds

    def first_look(self) -> "VerifyOptions | None":
        """A small check to run before this one, unless this one is not much larger."""
        small = replace(
            self,
            concurrency=min(self.concurrency, 8),
            conversations=min(self.conversations, 3),
            rounds=1,
            context=min(self.context, 256),
            max_tokens=min(self.max_tokens, 48),
            evict_tokens=0,
        )
        larger = self.loaded > small.loaded and self.loaded * self.context > 4 * small.loaded * small.context
        return small if larger else None


@dataclass(frozen=True)
class Transcript:
    """One run of a conversation. Those with the same name send the same prompts."""

    conversation: Conversation
    name: str
    answers: list[Answer] = field(default_factory=list)


async def check(
    target: Target,
    options: VerifyOptions,
    stage: Stage,
    chance: random.Random,
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    """`say` gets the verdict of a first look that passes. One that fails is the report."""
    began = time.monotonic()
    async with connect(target) as client:
        if small := options.first_look():
            cuts = small.max_tokens < options.max_tokens
            first = await _Check(client, small, stage, chance, cuts_answers=cuts).run()
            if first.faults:
                first.notes.append(
                    "The first look, with short conversations, found these, so no more were run."
                )
                return first
            say(
                f"First verdict, after {time.monotonic() - began:.0f} s: PASS, on "
                f"{first.answers.total()} short answers, {small.concurrency} at once. The full check follows."
            )
        return await _Check(client, options, stage, chance).run()


class _Check:
    def __init__(
        self,
        client: Client,
        options: VerifyOptions,
        stage: Stage,
        chance: random.Random,
        *,
        cuts_answers: bool = False,
    ) -> None:
        """With `cuts_answers`, the token limit is lower than the user's, so reaching it is no mistake."""
        self._cuts_answers = cuts_answers
        self._client, self._options, self._stage, self._chance = client, options, stage, chance
        self._capabilities = Capabilities(client, CHAT)
        self._report = Report(client.base, client.model, options.concurrency)
        self._text_fields: Json = {}
        self._tool_fields: Json | None = None
        self._replays_reasoning = True
        self._words = 0

    async def run(self) -> Report:
        await self._learn_capabilities()
        options, report = self._options, self._report
        conversations = make_conversations(
            self._chance, options.conversations, self._words, tools=self._tool_fields is not None
        )
        quiet = await self._run_all(
            "Alone", [Transcript(conversation, self._name()) for conversation in conversations]
        )
        self._grade(quiet)
        originals = list(itertools.islice(itertools.cycle(quiet), options.loaded))
        loaded = await self._run_under_load("Under load", originals)
        self._compare(originals, loaded)
        await self._weigh(originals, loaded)
        if not report.faults and not _computed_anew(loaded):
            await self._load_first(originals)
        return report

    async def _learn_capabilities(self) -> None:
        capabilities, notes = self._capabilities, self._report.notes
        if (answer := await capabilities.greet()).error:
            raise self._client.refusal(answer.status, answer.error)
        await capabilities.adopt({"stream_options": {"include_usage": True}})
        if not await capabilities.adopt({"temperature": 0}):
            notes.append("The server refuses temperature 0, so its answers may differ by chance.")
        await capabilities.adopt({"cache_salt": self._name()})
        await capabilities.measure_words()
        longest = (self._client.max_length or 1 << 30) // 2
        self._words = capabilities.words(min(self._options.context, longest))
        self._options = replace(self._options, max_tokens=min(self._options.max_tokens, max(longest // 2, 1)))
        if await capabilities.accepts({"tools": TOOLS}):
            # Some servers take tools or logprobs, but not both at once.
            both = await capabilities.accepts({"tools": TOOLS, **_LOGPROBS})
            self._tool_fields = {"tools": TOOLS, **(_LOGPROBS if both else {})}
            history = [*said(CHAT, "Hello.")["messages"], *called(1, "read_file", {"path": "a"}, "Empty.")]
            self._replays_reasoning = await capabilities.accepts({"tools": TOOLS, "messages": history})
        else:
            notes.append("The server refuses tools, so no tool call was checked.")
        self._text_fields = _LOGPROBS if await capabilities.accepts(_LOGPROBS) else {}

    async def _load_first(self, originals: list[Transcript]) -> None:
        """For a server whose cache may have answered the loaded run: new prompts, under load before alone."""
        options, report = self._options, self._report
        report.notes.append(
            "The server's cache may have held the prompts, so new ones were also run under load."
        )
        twins = await self._run_under_load("Under load, new prompts", self._renamed(originals))
        pairs = enumerate(zip(originals, twins, strict=True))
        again = [
            twin
            for index, (original, twin) in pairs
            if index < options.conversations or _worse(original, twin)
        ]
        await self._evict()
        alone = await self._run_all("Those, alone", again)
        self._compare(alone, again)
        await self._weigh(originals, twins)
        if not report.faults and not _computed_anew(alone):
            report.notes.append(
                "Rare damage that stays in the cache can go unseen. --evict-tokens empties the cache."
            )

    async def _weigh(self, originals: list[Transcript], loaded: list[Transcript]) -> None:
        """Judge the wrong answers that may be the model's own: its mistakes do not grow with load."""
        report, count = self._report, len(loaded)
        if report.faults or not (failed := _failures(originals, loaded)):
            return
        if chance_of(failed, 0, count) > _FALSE_ALARM:
            report.notes.append(
                f"{failed} of {count} conversations went wrong under load: too few to rule out chance."
            )
            return
        mistakes = _failures(originals, await self._run_all("Alone, new prompts", self._renamed(originals)))
        report.notes.append(f"Of {count} conversations, {failed} went wrong under load and {mistakes} alone.")
        if chance_of(failed, mistakes, count) <= _FALSE_ALARM:
            for original, transcript in zip(originals, loaded, strict=True):
                for turn, problem in _worse(original, transcript):
                    self._add_fault(original, transcript, turn, problem)

    async def _evict(self) -> None:
        """Push the loaded run's pages out of the server's cache."""
        if not self._options.evict_tokens:
            return
        count = math.ceil(self._capabilities.words(self._options.evict_tokens) / self._words)
        step = self._stage("Emptying the cache", count)

        async def fill(_: int) -> Answer:
            text = f"{self._name()} {prose(self._chance, self._words)}"
            answer = await self._client.ask(CHAT, self._capabilities.body(1) | said(CHAT, text))
            step()
            return answer

        answers = await at_once(self._options.concurrency, fill, range(count))
        if errors := [answer.error for answer in answers if answer.error]:
            self._report.failed_requests.update(errors)
            self._report.notes.append(
                f"{len(errors)} of {count} filler requests failed, so the cache may not have been emptied."
            )

    async def _run_under_load(self, title: str, transcripts: Sequence[Transcript]) -> list[Transcript]:
        loaded, report = await self._run_all(title, transcripts, self._options.concurrency), self._report
        answers = list(_answers(loaded))
        if all(answer.busy for answer in answers):
            raise Unusable(f"{report.url} refused all of the load. Lower --concurrency or raise --timeout.")
        report.failed_requests.update(answer.error for answer in answers if answer.error)
        return loaded

    async def _run_all(
        self, title: str, transcripts: Sequence[Transcript], concurrency: int = 1
    ) -> list[Transcript]:
        """The same prompts, asked anew. A server that does not even serve one at a time ends the check."""
        step = self._stage(title, sum(len(transcript.conversation.turns) for transcript in transcripts))
        return await at_once(
            concurrency, lambda transcript: self._converse(transcript, step, concurrency == 1), transcripts
        )

    async def _converse(self, transcript: Transcript, step: Callable[[], None], alone: bool) -> Transcript:
        conversation, fresh = transcript.conversation, replace(transcript, answers=[])
        body = self._capabilities.body(self._options.max_tokens)
        body |= (conversation.uses_tools and self._tool_fields) or self._text_fields
        if "cache_salt" in body:
            body["cache_salt"] = self._name()
        for turn in range(len(conversation.turns)):
            messages = conversation.history(turn, transcript.name)
            if not self._replays_reasoning:
                messages = [
                    {key: each[key] for key in each if key != "reasoning_content"} for each in messages
                ]
            answer = await self._client.ask(CHAT, body | {"messages": messages})
            if alone and (answer.busy or answer.status in (None, 401, 403)):
                raise self._client.refusal(answer.status, answer.error)
            fresh.answers.append(answer)
            step()
        return fresh

    def _grade(self, quiet: list[Transcript]) -> None:
        answers = list(_answers(quiet))
        if all(answer.error and not answer.scored for answer in answers):
            raise self._client.refusal(answers[0].status, answers[0].error)
        if not any(answer.scored for answer in answers):
            self._report.notes.append(
                "The server gives no logprobs, so an answer counts only if it turns wrong."
            )
        self._report.quiet_answers = len(answers)
        self._report.quiet_failures = [
            failed_turn(transcript.conversation.name, turn, problem, answer)
            for transcript in quiet
            for turn, answer in enumerate(transcript.answers)
            for problem in problems(transcript.conversation.turns[turn], answer)
        ]

    def _compare(self, quiet: list[Transcript], loaded: list[Transcript]) -> None:
        for alone, busy in zip(quiet, loaded, strict=True):
            for index, turn in enumerate(alone.conversation.turns):
                comparison = compare(turn, alone.answers[index], busy.answers[index], self._options.tolerance)
                self._report.count(comparison)
                for problem in comparison.faults:
                    self._add_fault(alone, busy, index, problem)

    def _add_fault(self, alone: Transcript, loaded: Transcript, turn: int, problem: Problem) -> None:
        answers = alone.answers[turn], loaded.answers[turn]
        if self._cuts_answers and answers[1].finish == "length" and problem.kind in _INCOMPLETE:
            return
        self._report.faults.append(failed_turn(alone.conversation.name, turn, problem, *answers))

    def _renamed(self, transcripts: list[Transcript]) -> list[Transcript]:
        return [Transcript(transcript.conversation, self._name()) for transcript in transcripts]

    def _name(self) -> str:
        return f"{self._chance.getrandbits(48):012x}"


def _answers(transcripts: list[Transcript]) -> Iterable[Answer]:
    return (answer for transcript in transcripts for answer in transcript.answers)


def _worse(quiet: Transcript, other: Transcript) -> list[tuple[int, Problem]]:
    return [
        (index, problem)
        for index, turn in enumerate(quiet.conversation.turns)
        for problem in new_problems(turn, quiet.answers[index], other.answers[index])
    ]


def _failures(quiet: list[Transcript], others: list[Transcript]) -> int:
    return sum(bool(_worse(*pair)) for pair in zip(quiet, others, strict=True))


def _computed_anew(transcripts: list[Transcript]) -> bool:
    """Whether the server's own counts show that its cache did not hold these conversations beforehand."""
    # A server that never counts a hit, not even in a later turn, may just not be counting.
    counts_hits = any(answer.cached_tokens for answer in _answers(transcripts))
    openings = [transcript.answers[0] for transcript in transcripts]
    hits = sum((answer.cached_tokens or 0) * 2 > (answer.prompt_tokens or 0) for answer in openings)
    return counts_hits and hits * 10 <= len(openings)
