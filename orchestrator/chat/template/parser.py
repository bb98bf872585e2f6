"""Reads a think block at the start of an answer as reasoning, and all else as content."""

import re
from enum import Enum, auto

from orchestrator.chat.events import Content, Event, Reasoning
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN
from orchestrator.text.stop_strings import StopStrings


class ThinkState(Enum):
    """In the order in which an answer passes them. The line breaks after a tag belong to no text."""

    START = auto()
    AFTER_OPENING_TAG = auto()
    REASONING = auto()
    AFTER_CLOSING_TAG = auto()
    CONTENT = auto()


# Looking a member up in its class would cost more than the rest of a token's reading.
_START, _AFTER_OPENING_TAG, _REASONING, _AFTER_CLOSING_TAG, _CONTENT = ThinkState
_STRAY_TAG = re.compile(f"\n*{THINK_CLOSE}")


class ThinkParser:
    """See `OutputParser`."""

    def __init__(self, *, may_open: bool, in_reasoning: bool) -> None:
        self._state = _REASONING if in_reasoning else _START if may_open else _CONTENT
        self._held = ""
        """What may be the start of a tag, before the content has begun."""
        self._line_breaks = 0
        """Those that open the answer, which are content unless a tag follows."""
        self._reasoning = StopStrings([THINK_CLOSE])

    def feed(self, text: str) -> list[Event]:
        if self._state is _CONTENT:
            return [Content(text)] if text else []
        if self._state is _REASONING:
            thought = self._reasoning.feed(text)
            events: list[Event] = [Reasoning(thought)] if thought else []
            if self._reasoning.found:
                events += self._enter(_AFTER_CLOSING_TAG, self._reasoning.flush())
            return events
        if self._state is _AFTER_OPENING_TAG:
            return self._enter(_REASONING, text) if (text := text.lstrip("\n")) else []
        return self._before_content(self._held + text)

    def finish(self, *, truncated: bool) -> list[Event]:
        if thought := self._reasoning.flush():
            return [Reasoning(thought)]
        return self._begin_content(self._held)

    def _before_content(self, text: str) -> list[Event]:
        """Here a tag is markup. Once the content has begun, it is quoted."""
        self._held, start = "", 0
        while stray := _STRAY_TAG.match(text, start):
            self._state, start = _AFTER_CLOSING_TAG, stray.end()
        rest = text[start:].lstrip("\n")
        if self._state is _START:
            self._line_breaks += len(text) - len(rest)
            if rest.startswith(THINK_OPEN):
                self._line_breaks = 0
                return self._enter(_AFTER_OPENING_TAG, rest.removeprefix(THINK_OPEN))
        else:
            self._line_breaks = 0
        if THINK_CLOSE.startswith(rest) or (self._state is _START and THINK_OPEN.startswith(rest)):
            self._held = rest
            return []
        return self._begin_content(rest)

    def _begin_content(self, text: str) -> list[Event]:
        text, self._line_breaks = "\n" * self._line_breaks + text, 0
        return self._enter(_CONTENT, text)

    def _enter(self, state: ThinkState, text: str) -> list[Event]:
        self._state = state
        return self.feed(text)
