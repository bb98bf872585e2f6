"""A cursor over text that is still arriving.

Each method is a generator that yields whenever it needs more text, so a parser reads as straight-line code.
None decides anything that more text could change, and none keeps more than one pattern's length unread.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from orchestrator.chat.tool_formats.json_text import skip
from orchestrator.chat.tool_formats.tagged.patterns import Pattern

T = TypeVar("T")
Reading = Generator[None, None, T]
Send = Callable[[str], None]

SPACE = re.compile(r"[ \t\r\n]*")
_INITIAL = re.compile("[<\n]")
"""What every pattern given to `until` starts with."""
_MAX_HELD = 64


class EndOfText(Exception):
    """The text has ended where more was due."""


class Reader:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended
        self.truncated = False

    @property
    def unread(self) -> str:
        return self.text[self.at :]

    def add(self, chunk: str) -> None:
        self.text, self.at = self.text[self.at :] + chunk, 0

    def more(self) -> Reading[None]:
        if self.ended:
            raise EndOfText
        yield

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes all of a run, which the end of the text also ends."""
        parts = []
        while True:
            start, self.at = self.at, skip(characters, self.text, self.at)
            parts.append(self.text[start : self.at])
            if self.at < len(self.text) or self.ended:
                return "".join(parts)
            yield

    def next_character(self) -> Reading[str]:
        """Skips whitespace, and looks at what follows."""
        yield from self.run(SPACE)
        if self.at == len(self.text):
            raise EndOfText
        return self.text[self.at]

    def peek(self, pattern: Pattern) -> Reading[str]:
        """The match at the cursor, or nothing."""
        while not (found := pattern.whole.match(self.text, self.at)):
            if not pattern.start.match(self.text, self.at):
                return ""
            yield from self.more()
        return found[0]

    def take(self, pattern: Pattern) -> Reading[str]:
        found = yield from self.peek(pattern)
        self.at += len(found)
        return found

    def until(self, pattern: Pattern, send: Send) -> Reading[str]:
        """Sends the text before the next match, and returns the match, which stays unread."""
        while True:
            text, at = self.text, self.at
            end, found = len(text), None
            if initial := _INITIAL.search(text, at):
                found = pattern.whole.search(text, initial.start())
                stop = found or pattern.start.search(text, max(initial.start(), end - _MAX_HELD))
                end = stop.start() if stop else end
            self.at = end
            if end > at:
                send(text[at:end])
            if found:
                return found[0]
            if self.ended:
                raise EndOfText
            yield
