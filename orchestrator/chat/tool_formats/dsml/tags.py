"""What counts as markup in a model's output, and how one tag is read, in any dialect."""

import re
from typing import Literal, NamedTuple

from orchestrator.chat.events import MalformedKind
from orchestrator.chat.think import THINK_PATTERN
from orchestrator.chat.tool_formats.errors import MalformedOutput

MAX_TAG = 1024
"""Characters in a tag, its names included."""

_BAR = "[|｜]"
_BARS = _BAR + "{1,2}"
_SEPARATOR = r"(?:\n\n?|\r\n(?:\r\n)?)[ \t]{0,8}"
ANY_MARKER = f"{_BARS}DSML{_BARS}"
DSML_START = f"</?{_BARS}DSML|</?DSML{_BAR}|{_BARS}DSML{_BAR}"
"""A marker, or one that has lost a bar and stands in a tag. Prose never holds this."""


def _starts(word: str) -> str:
    """A pattern for any start of `word`, the empty one included."""
    return "".join(f"(?:{letter}" for letter in word) + ")?" * len(word)


_OPEN_END = f"</?{_starts('think')}|</?{_starts('DSML')}|(?:</?)?{_BARS}{_starts('DSML')}"

PROSE_END = re.compile(rf"(?=[<|｜\r\n])(?:{THINK_PATTERN}|(?:{_SEPARATOR})?(?P<dsml>{DSML_START}))")
VALUE_MARKER = re.compile(f"(?=[<|｜])(?P<bracket></?)?(?P<marker>{ANY_MARKER})")

# Ends of a text that the next chunk could turn into a match of the above. None is longer than MAX_OPEN_END.
MAX_OPEN_END = 24
OPEN_END = re.compile(rf"(?=[<|｜])(?:{_OPEN_END})\Z")
PROSE_OPEN_END = re.compile(rf"(?=[<|｜\r\n])(?:{_SEPARATOR})?(?:{_OPEN_END}|\r)?\Z")
VALUE_OPEN_END = re.compile(rf"(?=[<|｜])(?:</?)?(?:{_BARS}(?:DSML{_BAR}|{_starts('DSML')}))?\Z")

CUT_MARKER = re.compile(rf"</?{_BARS}(?P<letters>D)?")
"""Tells an open end that is a tag cut short from one that is ordinary text."""

_EXTENT = re.compile(r"""(?:[^>"']++|"[^"]*+"|'[^']*+')*+>""")
_ATTRIBUTE = re.compile(r"""\s++(\w++)\s*+=\s*+(?:"([^"\n]*+)"|'([^'\n]*+)'|(\w++))""")
_TAG = re.compile(
    rf"<(?P<slash>/?)(?P<marker>{ANY_MARKER})\s*+(?P<word>[\w▁-]++(?: calls?\b)?)"
    rf"(?P<attributes>(?:{_ATTRIBUTE.pattern})*)\s*+(?P<empty>/?)>"
)
_BLOCK_WORD = re.compile("call|tool|function", re.IGNORECASE)


class Tag(NamedTuple):
    kind: Literal["calls", "invoke", "parameter"]
    marker: str
    """As this tag spells it."""
    closing: bool
    self_closing: bool
    attributes: dict[str, str]
    end: int


def read_tag(text: str, start: int) -> Tag | None:
    """The tag at `start`, or None if the text ends inside it."""
    extent = _EXTENT.match(text, start, start + MAX_TAG)
    if extent is None and len(text) < start + MAX_TAG:
        return None
    tag = extent and _TAG.fullmatch(text, start, extent.end())
    if not tag:
        raise MalformedOutput(MalformedKind.GARBLED)
    pairs = _ATTRIBUTE.findall(tag["attributes"])
    attributes = {key: "".join(spellings) for key, *spellings in pairs}
    if len(attributes) < len(pairs) or (tag["slash"] and (pairs or tag["empty"])):
        raise MalformedOutput(MalformedKind.GARBLED)
    kind: Literal["calls", "invoke", "parameter"]
    if tag["word"] == "invoke":
        kind = "invoke"
    elif tag["word"] == "parameter":
        kind = "parameter"
    elif _BLOCK_WORD.search(tag["word"]) and not pairs:
        kind = "calls"
    else:
        raise MalformedOutput(MalformedKind.GARBLED)
    return Tag(kind, tag["marker"], bool(tag["slash"]), bool(tag["empty"]), attributes, tag.end())
