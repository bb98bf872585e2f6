"""What a check found, as JSON and as text."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace

from orchestrator.tools.client.answer import Answer, Json
from orchestrator.tools.verify.judge import Comparison, Problem

_SHOWN = 5
_EXCERPT = 160
_AGREEMENTS = {
    "same": "the same",
    "rounding": "differ by rounding",
    "undecided": "differ, with no logprobs to say why",
    "corrupt": "corrupt",
    "unanswered": "not answered both times",
}


@dataclass(frozen=True)
class FailedTurn:
    probe: str
    """The conversation's name, under its key in the JSON."""
    turn: int
    kind: str
    detail: str
    alone: str
    loaded: str | None


@dataclass
class Report:
    url: str
    model: str
    concurrency: int
    quiet_answers: int = 0
    answers: Counter[str] = field(default_factory=Counter)
    """The loaded answers, by how they agree with the quiet ones."""
    largest_rounding: float = 0.0
    faults: list[FailedTurn] = field(default_factory=list)
    quiet_failures: list[FailedTurn] = field(default_factory=list)
    failed_requests: Counter[str] = field(default_factory=Counter)
    """Every request under load that got no whole answer, compared or not, by its error."""
    notes: list[str] = field(default_factory=list)

    def count(self, comparison: Comparison) -> None:
        self.answers[comparison.agreement] += 1
        if comparison.agreement == "rounding":
            self.largest_rounding = max(self.largest_rounding, comparison.drift)

    def as_json(self) -> Json:
        answers = {name: self.answers[name] for name in _AGREEMENTS}
        # `asdict` would count a `Counter`'s items.
        others = asdict(replace(self, answers=Counter(), failed_requests=Counter()))
        counts = {"answers": answers, "failed_requests": dict(self.failed_requests)}
        return {"passed": not self.faults, **others, **counts}

    def lines(self) -> list[str]:
        counts = ", ".join(
            f"{self.answers[key]} {text}" for key, text in _AGREEMENTS.items() if self.answers[key]
        )
        wrong = len({(each.probe, each.turn) for each in self.quiet_failures})
        lines = [
            f"{self.model} at {self.url}",
            f"Alone: {self.quiet_answers - wrong} of {self.quiet_answers} answers right.",
            f"Under load, {self.concurrency} at once, beside the same prompts alone: {counts}.",
        ]
        if self.answers["rounding"]:
            lines.append(f"Rounding moved a logprob by up to {self.largest_rounding:.2g}.")
        if self.failed_requests:
            lines.append(f"{self.failed_requests.total()} requests under load failed:")
            lines += [f"  {count} x {error}" for error, count in self.failed_requests.most_common(_SHOWN)]
        lines += [f"Note: {note}" for note in self.notes]
        lines += _section("Wrong even alone, so not counted", self.quiet_failures, _SHOWN // 2)
        lines += _section("Faults under load", self.faults, _SHOWN)
        return [*lines, "", f"FAIL: {_tally(self.faults)}." if self.faults else "PASS: no fault under load."]


def failed_turn(
    conversation: str, turn: int, problem: Problem, alone: Answer, loaded: Answer | None = None
) -> FailedTurn:
    under_load = _spell(loaded) if loaded else None
    return FailedTurn(conversation, turn + 1, problem.kind, problem.detail, _spell(alone), under_load)


def _spell(answer: Answer) -> str:
    calls = [f"{call.name}({call.arguments})" for call in answer.calls.values()]
    parts = [answer.reasoning and f"[reasoning: {answer.reasoning}]", answer.content, *calls]
    return " ".join(filter(None, parts))


def _tally(turns: list[FailedTurn]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in Counter(each.kind for each in turns).most_common())


def _section(title: str, turns: list[FailedTurn], shown: int) -> list[str]:
    lines = ["", f"{title}: {_tally(turns)}"] if turns else []
    for kind in dict.fromkeys(each.kind for each in turns):
        for each in [each for each in turns if each.kind == kind][:shown]:
            lines.append(f"  {each.probe}, turn {each.turn}: {kind}: {each.detail}")
            for label, text in (("alone ", each.alone), ("loaded", each.loaded)):
                if text:
                    lines.append(f"    {label} {'...' if len(text) > _EXCERPT else ''}{text[-_EXCERPT:]}")
    return lines
