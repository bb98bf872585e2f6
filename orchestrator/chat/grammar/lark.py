"""Writes grammars in llguidance's Lark syntax. Callers' text enters only through `literal` and `regex`."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from orchestrator.chat.grammar import cost

ANYTHING = "/(?s:.*)/"
MAX_UNORDERED = 64
"""A rule's parameter has this many bits, and each member takes one."""
_PAST_A_LIMIT = re.compile(
    r"Unable to determine if regex is empty|can't determine if|fuel|too (big|large|complex)"
)


class Unenforceable(Exception):
    """No grammar holds a model to this schema. The message says why."""


class OverBudget(Exception):
    """Writing the grammar has taken far more than its schemas' size explains."""


class Banned(NamedTuple):
    """The markup that a grammar keeps out of free text."""

    pattern: str
    character: str
    """One that the format's own marker cannot do without. Text of a bounded length lacks it instead."""


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    """As in JSON Schema, `\\d` and `\\w` mean ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def lacking(pattern: str) -> str:
    """A terminal for any text in which `pattern` does not occur.

    Never intersect it with a counted repeat: the lexer then runs out of fuel in mid-answer.
    """
    return f"({ANYTHING} & ~({ANYTHING} {regex(pattern)} {ANYTHING}))"


def check(grammar: str, schema: Any = None) -> None:
    """Raises `Unenforceable`, and blames `schema` if the grammar is past one of llguidance's own limits.

    Those are left at their defaults, as in a worker, which must be able to compile whatever passes here.
    """
    if error := LLMatcher.validate_grammar(grammar):
        if _PAST_A_LIMIT.search(error):
            raise Unenforceable(f"it is too complex{cost.blame(cost.weights(schema))}")
        if "Regex is empty" in error:  # What follows is llguidance's own notation.
            raise Unenforceable("no string fits its `pattern` together with its other keywords")
        if "oneOf constraints are not supported" in error:
            raise Unenforceable("a value could fit two options of a `oneOf`; give them a tag, or use `anyOf`")
        lines = [line.strip() for line in error.splitlines() if line.strip()]
        # A bad pattern's cause comes after its echo; any other cause comes first.
        cause = next((line for line in lines if line.startswith("error:")), lines[0])
        raise Unenforceable(cause.split("failed to compile JSON schema: ")[-1][:300])


class LarkWriter:
    def __init__(self, budget: int) -> None:
        """`budget` counts the characters of rules, repeated ones too: a `$ref` is written out at each use."""
        self._budget = budget
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines, ""])

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later, for a rule that refers to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer never backs up, so free text and the tag that ends it must share one."""
        return self._named("T", body)

    def spend(self, body: str) -> None:
        self._budget -= len(body)
        if self._budget < 0:
            raise OverBudget("its `$ref`s lead to large definitions too many times")

    def _named(self, prefix: str, body: str) -> str:
        self.spend(body)
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.reserve(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def members(self, required: Sequence[str], optional: Sequence[str], extra: str | None, comma: str) -> str:
        """Each required member once, each optional one at most once, and any number of extras.

        Extras wait for the required members: a model free to write any name may never hit on those.
        """
        members = [*required, *optional]
        extras = self.rule(f"({comma} {extra})*") if extra else ""
        if not members:
            return self.rule(f"({extra} {extras})?" if extra else '""')
        if len(members) > MAX_UNORDERED:
            return self._ordered(required, optional, extras, comma)
        rest = self.reserve()
        complete = f"is_ones([0:{len(required)}])" if required else "true"
        steps = [f"{extras or literal('')} %if {complete}"]
        first = [] if required else ['""']
        for bit, member in enumerate(members):
            step = f"{comma} {member} {rest}::set_bit({bit})"
            steps.append(f"{step} %if bit_clear({bit})")
            if extra and bit >= len(required):
                steps.append(f"{comma} {extra} {extras} {step} %if and(bit_clear({bit}), {complete})")
            first.append(f"{member} {rest}::{1 << bit:#x}")
        if extra and not required:
            first.append(f"{extra} {rest}::0x0")
        self.define(f"{rest}::_", "\n  | ".join(steps))
        return self.rule(" | ".join(first))

    def _ordered(self, required: Sequence[str], optional: Sequence[str], extras: str, comma: str) -> str:
        if required:
            tail = " ".join(f"({comma} {member})?" for member in optional)
            return self.rule(f"{f' {comma} '.join(required)} {tail} {extras}")
        return self.rule(f"({self._some(optional, comma)} {extras})?")

    def _some(self, members: Sequence[str], comma: str) -> str:
        """One or more, in order. A tree, since a long chain of rules overflows llguidance's stack."""
        if len(members) == 1:
            return members[0]
        half = len(members) // 2
        left, right = self._some(members[:half], comma), self._some(members[half:], comma)
        return self.rule(f"{left} ({comma} {right})? | {right}")
