"""What the parser looks for in each `Syntax`, as patterns that also know their own beginnings."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from orchestrator.chat.think import THINK_CLOSE, THINK_TAGS
from orchestrator.chat.tool_formats.tagged.syntax import JsonCall, Syntax

ARGUMENT_KEYS = ("arguments", "parameters")
"""Models of either family slip into the other's key."""
CALL_SEPARATOR = ";"

_SEPARATOR = r"\n{0,2}"
_GAP = r"[ \t\r\n]{0,32}"


class Pattern:
    """Any of some sequences of regular expressions, each of a bounded length."""

    def __init__(self, sequences: Iterable[Sequence[str]]) -> None:
        sequences = list(sequences)
        self.whole = re.compile("|".join(map("".join, sequences)))
        starts = ("".join(f"(?:{step}" for step in steps) + ")?" * len(steps) for steps in sequences)
        self.start = re.compile(rf"(?:{'|'.join(starts)})\Z")
        """An end of the text that more could make a match of."""


def _letters(text: str) -> list[str]:
    return [re.escape(letter) for letter in text]


def any_of(*tags: str, before: str = "") -> Pattern:
    return Pattern([before, *_letters(tag)] for tag in tags if tag)


def bare_heads(gap: str = _GAP, name: str = r'[^"\\]{0,256}') -> list[list[str]]:
    """How a call with no tag begins. Other JSON is an answer."""

    def spaced(*words: str) -> list[str]:
        return [step for word in words for step in (gap, *_letters(word))]

    return [
        [*spaced("{", *kind, '"name"', ":", '"'), name, '"', *spaced(",", f'"{key}"', ":")]
        for kind in ((), ('"type"', ":", '"function"', ","))
        for key in ARGUMENT_KEYS
    ]


class Patterns:
    def __init__(self, syntax: Syntax) -> None:
        bare = isinstance(syntax.body, JsonCall) and syntax.body.bare
        self.think = any_of(*THINK_TAGS, before=_SEPARATOR)
        self.content_end = any_of(*syntax.markup, before=_SEPARATOR)
        self.reasoning_end = Pattern(
            [_letters(THINK_CLOSE), *([_SEPARATOR, *_letters(tag)] for tag in syntax.markup)]
        )
        self.tag = any_of(*syntax.tags, THINK_CLOSE, CALL_SEPARATOR if bare else "")
        self.bare_call = Pattern(bare_heads()) if bare else None


@cache
def patterns(syntax: Syntax) -> Patterns:
    return Patterns(syntax)


@cache
def exactly(text: str) -> Pattern:
    return any_of(text)


def after_value(syntax: Syntax) -> list[str]:
    """The tags that can follow a raw value. Its closing tag is text unless one does."""
    assert syntax.parameters
    return [tag for tag in (syntax.parameters.key.open, syntax.call.close, syntax.wrapper.close) if tag]


@cache
def value_end(syntax: Syntax) -> Pattern:
    assert syntax.parameters
    padding, close = syntax.parameters.padding, syntax.parameters.value.close
    return Pattern(
        [f"(?:{re.escape(padding)})?", *_letters(close), _GAP, *_letters(tag)] for tag in after_value(syntax)
    )
