"""A string schema's constraints, as terminals over the string's own characters."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from orchestrator.chat.grammar.lark import ANYTHING, Banned, Unenforceable, either, regex

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]{1,64}"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    some = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}})" if most else "()"
    return some if least else f"{some}?"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+D|\d+M(\d+D)?|\d+Y(\d+M(\d+D)?)?)({_HOURS})?|{_HOURS})",
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]{{0,31}}:{_URI_TEXT}(#{_URI_TEXT})?",
}

KNOWN_FORMATS = frozenset(_FORMATS)
STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}

_LOOK_AHEAD = ["(", "?", "="], ["(", "?", "!"]
_FLAGS = re.compile(r"\(\?([is]+)\)")
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def bounds(schema: Mapping[str, Any], least: str, most: str) -> tuple[int, int | None]:
    low, high = schema.get(least, 0), schema.get(most)
    for bound in (low, 0 if high is None else high):
        if type(bound) not in (int, float) or not 0 <= bound < 2**63 or bound % 1:
            raise Unenforceable(f"{least} and {most} must be whole numbers, 0 or more")
    if high is not None and high < low:
        raise Unenforceable(f"{least} is above {most}")
    # Generators of schemas write the largest integer to mean no limit.
    return int(low), None if high is None or high >= 2**31 - 1 else int(high)


def repeat(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"


def constraints(schema: Mapping[str, Any], banned: Banned) -> list[str]:
    """Terminals that the string must all match; none if it is free."""
    length = bounds(schema, "minLength", "maxLength")
    terminals = []
    if "pattern" in schema:
        flags, alternatives = _parsed(str(schema["pattern"]))
        terminals.append(either(_searching(pieces, flags) for pieces in alternatives))
    if "format" in schema:
        terminals.append(regex(_FORMATS[schema["format"]]))
    if length == (0, None) and not terminals:
        return []
    return [regex(f"[^{re.escape(banned.character)}]{repeat(*length)}"), *terminals]


def needs_own_rule(schema: Mapping[str, Any]) -> bool:
    """llguidance's compiler has no look-ahead, and gives February 29 days in every year."""
    if "pattern" in schema:
        return str(schema["pattern"]).startswith(("^(?=", "^(?!"))
    return schema.get("format") in ("date", "date-time")


def whole_match(pattern: str) -> str:
    """A terminal for the texts that `pattern` matches from their first character to their last."""
    flags, alternatives = _parsed(pattern)
    return either(_matching(pieces, flags, ends=True) for pieces in alternatives)


def _parsed(pattern: str) -> tuple[str, list[list[str]]]:
    """The flags at its start, which hold for all of its alternatives, and those."""
    flags = _FLAGS.match(pattern)
    return flags[1] if flags else "", _alternatives(_PIECE.findall(pattern, flags.end() if flags else 0))


def _alternatives(pieces: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    return alternatives


def _searching(pieces: list[str], flags: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and a terminal matches the whole."""
    if pieces[:1] == ["^"]:
        return _matching(pieces, flags)
    if "^" in pieces:
        raise Unenforceable("the pattern has an anchor inside a group")
    return f"{ANYTHING} {_matching(pieces, flags)}"


def _matching(pieces: list[str], flags: str, *, ends: bool = False) -> str:
    """The texts that begin with a match, which may itself begin with look-aheads."""
    start, conditions = int(pieces[:1] == ["^"]), []
    while pieces[start : start + 3] in _LOOK_AHEAD:
        depths = accumulate((pieces[at] == "(") - (pieces[at] == ")") for at in range(start, len(pieces)))
        end = start + next((at for at, depth in enumerate(depths) if depth == 0), 0)
        if end == start:
            raise Unenforceable("the pattern has an unclosed group")
        ahead = either(_matching(each, flags) for each in _alternatives(pieces[start + 3 : end]))
        conditions.append(ahead if pieces[start + 2] == "=" else f"~{ahead}")
        start = end + 1
    at_end = pieces[start:][-1:] == ["$"]
    inner = pieces[start : len(pieces) - at_end]
    if "^" in inner or "$" in inner:
        raise Unenforceable("the pattern has an anchor inside a group")
    body = regex(f"(?{flags}:{''.join(inner)})") + ("" if at_end or ends else f" {ANYTHING}")
    return f"({' & '.join([f'({body})', *conditions])})"
