"""What is wrong with an answer, and what it means that two answers to one prompt differ."""

import json
import math
import re
from dataclasses import dataclass
from typing import Literal

from orchestrator.tools.client.answer import Answer, Call, Scored
from orchestrator.tools.verify.conversations import Turn

Kind = Literal["leaked markup", "lost context", "bad tool call", "diverged", "error"]
Agreement = Literal["same", "rounding", "undecided", "corrupt", "unanswered"]

_MARKUP = re.compile(
    r"DSML|<[｜|][^\s<>]{1,40}[｜|]>|\[/?(?:TOOL_CALLS|INST)\]"
    r"|</?(?:think|tool_calls?|tool_response|function_calls|function|invoke|parameter|arg_key)\b"
)
# A server with no reasoning parser leaves the reasoning at the start of the content.
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)(?:</think>|\Z)", re.DOTALL)
_ENOUGH_ALTERNATIVES = 5
_GRAVE = ("leaked markup", "error")


@dataclass(frozen=True)
class Problem:
    kind: Kind
    detail: str


@dataclass(frozen=True)
class Comparison:
    agreement: Agreement
    faults: tuple[Problem, ...] = ()
    drift: float = 0.0


def problems(turn: Turn, answer: Answer) -> list[Problem]:
    content, texts = answer.content, [answer.reasoning]
    if inline := _INLINE_REASONING.match(content):
        content = content[inline.end() :]
        texts.append(inline[1])
    texts += [content, *(f"{call.name} {call.arguments}" for call in answer.calls.values())]
    found = [Problem("leaked markup", marker) for marker in dict.fromkeys(_MARKUP.findall("\n".join(texts)))]
    cut = " before the token limit" if answer.finish == "length" else ""
    if answer.error:
        found.append(Problem("error", answer.error))
    elif turn.tool is None:
        if turn.expected.lower() not in content.lower():
            found.append(Problem("lost context", f"it does not say {turn.expected}{cut}"))
    elif None in (arguments := [_arguments(call) for call in answer.calls.values()]):
        found.append(Problem("bad tool call", f"its arguments do not parse{cut}"))
    elif not any(
        call.name == turn.tool and turn.expected in str(given)
        for call, given in zip(answer.calls.values(), arguments, strict=True)
    ):
        found.append(Problem("bad tool call", f"it does not call {turn.tool} with {turn.expected}{cut}"))
    return found


def new_problems(turn: Turn, alone: Answer, loaded: Answer) -> list[Problem]:
    """What the loaded answer gets wrong that the quiet one got right."""
    if alone.error or loaded.busy:
        return []
    known = problems(turn, alone)
    kinds = {problem.kind for problem in known} - {"leaked markup"}
    return [
        problem for problem in problems(turn, loaded) if problem not in known and problem.kind not in kinds
    ]


def compare(turn: Turn, alone: Answer, loaded: Answer, tolerance: float) -> Comparison:
    """Up to the first token that differs, both runs saw the same text, so their logprobs must agree."""
    faults = tuple(new_problems(turn, alone, loaded))
    drift, fork = 0.0, None
    for position, (quiet, busy) in enumerate(zip(alone.scored, loaded.scored, strict=False), 1):
        drift = max(drift, _shift(quiet, busy), _shift(busy, quiet))
        if drift > tolerance or (_foreign(quiet, busy) and _foreign(busy, quiet)):
            chosen = (
                f"{quiet.token!r} ({quiet.logprob:.2f}) alone, {busy.token!r} ({busy.logprob:.2f}) under load"
            )
            detail = f"token {position} is {chosen}; logprobs moved by at least {drift:.2f}"
            return Comparison("corrupt", (*faults, Problem("diverged", detail)), drift)
        if quiet.token != busy.token:
            fork = quiet, busy
            break
    if fork and all(each.top for each in fork):
        # A near tie fell the other way. What follows is another answer, which may be wrong by the model's
        # own fault. But a model that was wholly right does not turn to markup or errors for that.
        grave = tuple(each for each in faults if each.kind in _GRAVE and not problems(turn, alone))
        return Comparison("corrupt" if grave else "rounding", grave, drift)
    if _text(alone) == _text(loaded) and bool(alone.error) == bool(loaded.error) and _answered(alone):
        return Comparison("corrupt" if faults else "rounding" if drift else "same", faults, drift)
    if alone.error or loaded.error:
        return Comparison("unanswered", faults, drift)
    return Comparison("corrupt" if faults else "undecided", faults, drift)


def chance_of(failures: int, quiet_failures: int, trials: int) -> float:
    """The chance that so many of the failures fall to the load, if it does no harm (Fisher's test)."""
    total = failures + quiet_failures
    ways = sum(math.comb(trials, k) * math.comb(trials, total - k) for k in range(failures, total + 1))
    return ways / math.comb(2 * trials, total)


def _shift(ours: Scored, theirs: Scored) -> float:
    """The least by which the other run's logprob of our token differs from ours."""
    if ours.token == theirs.token:
        return abs(ours.logprob - theirs.logprob)
    if ours.token in theirs.top:
        return abs(ours.logprob - theirs.top[ours.token])
    return max(0.0, ours.logprob - min(theirs.top.values(), default=0.0))


def _foreign(ours: Scored, theirs: Scored) -> bool:
    """Our best token is not among their best. This shows damage even where all logprobs are close."""
    best = ours.logprob >= max(ours.top.values(), default=0.0)
    absent = len(theirs.top) >= _ENOUGH_ALTERNATIVES and ours.token not in {theirs.token, *theirs.top}
    return best and absent and theirs.logprob > min(theirs.top.values())


def _arguments(call: Call) -> object | None:
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return None
    return list(arguments.values()) if isinstance(arguments, dict) else None


def _text(answer: Answer) -> object:
    return answer.reasoning, answer.content, list(answer.calls.values())


def _answered(answer: Answer) -> bool:
    return not answer.error or bool(answer.scored)
