"""Reads a think block at the very start of an answer as reasoning, and all else as content."""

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


class ThinkParser:
    """See `OutputParser`."""

    def __init__(self, *, may_open: bool, in_reasoning: bool) -> None:
        self._state = _REASONING if in_reasoning else _START if may_open else _CONTENT
        self._held = ""
        """The answer so far, while it may be the start of an opening tag."""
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
        if self._state is _START:
            text, self._held = self._held + text, ""
            if text.startswith(THINK_OPEN):
                return self._enter(_AFTER_OPENING_TAG, text.removeprefix(THINK_OPEN))
            if not THINK_OPEN.startswith(text):
                return self._enter(_CONTENT, text)
            self._held = text
        elif text := text.lstrip("\n"):
            return self._enter(_REASONING if self._state is _AFTER_OPENING_TAG else _CONTENT, text)
        return []

    def finish(self, *, truncated: bool) -> list[Event]:
        if thought := self._reasoning.flush():
            return [Reasoning(thought)]
        return [Content(self._held)] if self._held else []

    def _enter(self, state: ThinkState, text: str) -> list[Event]:
        self._state = state
        return self.feed(text)
