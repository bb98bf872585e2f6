"""Strict JSON, and finding where a value ends while it is still arriving."""

import json
import math
import re
from typing import Any

from orchestrator.chat.events import MalformedKind
from orchestrator.chat.tool_formats.errors import MalformedOutput

MAX_DEPTH = 128
WHITESPACE = " \t\r\n"

_STRING_RUN = re.compile(r'(?:[^"\\\x00-\x1f]++|\\[^\x00-\x1f])*+')
_STRUCTURE = re.compile(r'["\[\]{}<]')


class JsonScanner:
    """Follows one string, array or object to its end. Whether it is valid is for `load` to say."""

    def __init__(self) -> None:
        self.ended = False
        """The value has closed, or has met something that no JSON could continue with."""
        self.in_string = False
        self.strings = 0
        """How many have begun."""
        self._depth = 0

    def advance(self, text: str, at: int) -> int:
        """How far the value reaches. A final backslash is left to be given again with what it escapes."""
        while not self.ended:
            if self.in_string:
                at = skip(_STRING_RUN, text, at)
                if text[at : at + 2] in ("", "\\"):
                    return at
                self.in_string = False
                self.ended = text[at] != '"' or self._depth == 0
                at += 1
            elif found := _STRUCTURE.search(text, at):
                at = found.end()
                if found[0] == '"':
                    self.in_string = True
                    self.strings += 1
                else:
                    self._depth += 1 if found[0] in "[{" else -1
                    self.ended = found[0] == "<" or not 0 < self._depth <= MAX_DEPTH
            else:
                return len(text)
        return at


def skip(run: re.Pattern[str], text: str, at: int) -> int:
    found = run.match(text, at)
    return found.end() if found else at


def load(text: str) -> Any:
    """Refuses what readers of JSON disagree on: NaN, numbers past a double, repeated keys, deep nesting."""
    text = text.strip(WHITESPACE)
    if text.startswith(("[", "{")) and JsonScanner().advance(text, 0) < len(text):
        raise MalformedOutput(MalformedKind.INVALID_JSON)
    return load_scanned(text)


def load_scanned(text: str) -> Any:
    """`load`, for a text that a `JsonScanner` has already held to the limit of depth."""
    try:
        return _DECODER.decode(text)
    except ValueError:
        raise MalformedOutput(MalformedKind.INVALID_JSON) from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise MalformedOutput(MalformedKind.INVALID_JSON)
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise MalformedOutput(MalformedKind.DUPLICATE_PARAMETER)
    return members


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, object_pairs_hook=_unique)
