"""Finds a parameter that a raw value has swallowed, because the value's closing tag was lost."""

import re
from collections.abc import Iterable, Set

from orchestrator.chat.events import MalformedKind
from orchestrator.chat.grammar.schemas import DeclaredParameters
from orchestrator.chat.tool_formats.errors import MalformedOutput

# A parameter's tags in any format, however their marker is spelled or left out.
_OPENING = re.compile(
    r"""<[^<>/]{0,16}(?:parameter(?:\s{1,8}string=\S{1,8})?(?:\s{1,8}name)?\s{0,8}=|(?P<inline>arg_key>))"""
    r"""\s{0,8}["']?(?P<name>[^"'<>\n]{1,256}+)(?(inline)(?=</arg_key))"""
)
_CLOSING = re.compile(r"</[^<>]{0,16}(?:parameter|arg_value)")
# What follows the name where an element of someone's XML is called `parameter` too.
_OTHER_XML = re.compile(r"""["']\s{0,32}(?:/>|(?!string=)[\w:.-]{1,32}=)""")


def check_swallowed(
    values: Iterable[str], given: Set[str], declared: DeclaredParameters, call_close: str | None = None
) -> None:
    """Raises `MalformedOutput` if a value holds the tag of something that the answer lacks.

    Any such tag counts for a required parameter. For an optional one, or a call that follows `call_close`,
    the tag must stand as markup does, and have taken the value's closing tag for its own.
    """
    for value in values:
        tags = list(_OPENING.finditer(value))
        if not tags:
            continue
        if any(name in declared.required and name not in given for name in map(_name, tags)):
            raise MalformedOutput(MalformedKind.UNCLOSED_TAG)
        last = tags[-1]
        placed = last["inline"] or not value[: last.start()].rpartition("\n")[2].strip()
        placed = placed and not _OTHER_XML.match(value, last.end())
        lacking = _name(last) in declared.schemas and _name(last) not in given
        past_call = call_close is not None and call_close in value[: last.start()]
        if placed and (lacking or past_call) and not _CLOSING.search(value, last.end()):
            raise MalformedOutput(MalformedKind.UNCLOSED_TAG)


def _name(tag: re.Match[str]) -> str:
    return tag["name"].strip()
