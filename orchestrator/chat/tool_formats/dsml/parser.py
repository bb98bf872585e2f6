"""The state machine that reads one answer, as it arrives, into events."""

import logging
import re
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring as quoted
from typing import cast

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.events import CallArguments, Content, Event, Reasoning
from orchestrator.chat.tool_formats.dsml import markup
from orchestrator.chat.tool_formats.dsml.call import Call
from orchestrator.chat.tool_formats.dsml.dialects import THINK_CLOSE, THINK_OPEN
from orchestrator.chat.tool_formats.dsml.faults import Fault, Unreadable
from orchestrator.chat.tool_formats.dsml.json_text import Scanner, load_scanned, skip
from orchestrator.chat.tool_formats.dsml.shortcuts import SHORTCUTS, Table, Text
from orchestrator.chat.tool_formats.dsml.turn import Turn

logger = logging.getLogger(__name__)

_SPACE = re.compile(r"[ \t\r\n]*")
_MAX_GAP = 64
_NO_SHORTCUTS: Table = {}
_PROSE_EVENTS: dict[str, type[Text]] = {"reasoning": Reasoning, "content": Content}
_PLAIN = frozenset('<|｜"\\' + "".join(map(chr, range(32)))).isdisjoint
"""Whether a chunk has no character that means anything in prose or in a string."""


class Parser:
    """Reads every dialect. See `OutputParser`.

    A state is a method that takes the text and a position, and returns the position that it reached. It
    holds back whatever the next chunk could give another meaning, which is why chunking never matters.
    """

    _call: Call

    def __init__(
        self, tools: Sequence[Tool], tool_choice: ToolChoice | None = None, *, in_reasoning: bool = False
    ) -> None:
        self._turn = Turn(tools, tool_choice or ToolChoice(), in_reasoning)
        self._state: Callable[[str, int], int] = self._start
        self._held = ""
        self._tail = ""
        """The end of the prose sent so far, if it is the start of some markup."""
        self._within = ""
        """The kind of text that the last chunk ended in, if shortcuts apply there."""
        self._shortcuts = _NO_SHORTCUTS
        self._scanner = Scanner()
        self._gap = ""
        """Whitespace since the last tag: content if prose follows."""
        self._marker = ""
        """As the open parameter's tag spells it."""
        self._parts: list[str] = []
        """A value that is judged once it is whole."""

    def feed(self, text: str) -> list[Event]:
        step = self._shortcuts.get(text)
        if step is None:
            return self._read(text)
        event, self._shortcuts, self._held, self._tail = step
        if event is None:
            return []
        if self._parts:  # Inside a JSON value, which is checked at its end.
            self._parts.append(event.text)
        return [event]

    def _read(self, chunk: str) -> list[Event]:
        if not chunk:
            return []
        if self._within and not self._held and _PLAIN(chunk):
            event = _PROSE_EVENTS.get(self._within, CallArguments)(chunk)
            SHORTCUTS.learn(self._shortcuts, chunk, (event, self._shortcuts, "", self._tail))
            if self._parts:
                self._parts.append(chunk)
            return [event]
        within, strings = self._within, self._scanner.strings
        text, self._held, self._within = self._held + chunk, "", ""
        try:
            at = self._state(text, 0)
            stayed = within == self._within and at == len(text) and strings == self._scanner.strings
            while at < len(text):
                at = self._state(text, at)
        except Exception as error:
            self._fail(error)
        events, self._turn.events = self._turn.events, []
        table, self._shortcuts = self._shortcuts, _NO_SHORTCUTS
        if self._within:
            self._shortcuts = SHORTCUTS.table((self._within, self._held, self._tail))
            if stayed:
                sent = cast(Text, events[0]) if events else None
                SHORTCUTS.learn(table, chunk, (sent, self._shortcuts, self._held, self._tail))
        return events

    def finish(self, *, truncated: bool) -> list[Event]:
        held, turn = self._held, self._turn
        if self._state != self._ended:
            try:
                cut = markup.CUT_MARKER.search(held)
                in_tag = self._state == self._tag or bool(cut and (truncated or cut["letters"]))
                if self._state == self._between and held:
                    in_tag = True
                elif self._state in (self._start, self._prose) and not in_tag:
                    self._say(held)
                turn.end(truncated=truncated, in_tag=in_tag)
            except Exception as error:
                self._fail(error)
        self._state, self._shortcuts = self._ended, _NO_SHORTCUTS
        events, turn.events = turn.events, []
        return events

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, Unreadable):
            logger.error("The DSML parser failed; the turn is reported as malformed", exc_info=error)
        self._turn.fail(error.fault if isinstance(error, Unreadable) else Fault.INTERNAL)
        self._state = self._ended

    def _hold(self, text: str, at: int) -> int:
        self._held = text[at:]
        return len(text)

    def _ended(self, text: str, at: int) -> int:
        return len(text)

    # Prose

    def _start(self, text: str, at: int) -> int:
        """Until the answer has begun, the model may open a think block."""
        ahead = text[at : at + len(THINK_OPEN)]
        if ahead == THINK_OPEN:
            self._turn.in_reasoning = True
            at += len(THINK_OPEN)
        elif THINK_OPEN.startswith(ahead):
            return self._hold(text, at)
        self._state = self._prose
        return at

    def _prose(self, text: str, at: int) -> int:
        found = markup.PROSE_END.search(text, at)
        if found is None:
            open_end = markup.PROSE_OPEN_END.search(text, max(at, len(text) - markup.MAX_OPEN_END))
            end = open_end.start() if open_end else len(text)
            self._say(text[at:end])
            self._within = "reasoning" if self._turn.in_reasoning else "content"
            return self._hold(text, end)
        self._say(text[at : found.start()])
        if found["dsml"]:
            self._state = self._tag
            return found.start("dsml")
        if self._turn.in_reasoning and found[0] == THINK_CLOSE:
            self._turn.close_reasoning()
            self._tail, self._state = "", self._start
        else:
            self._say(self._seam())
        return found.end()

    def _say(self, text: str) -> None:
        if text:
            self._turn.events.append(Reasoning(text) if self._turn.in_reasoning else Content(text))
            open_end = markup.OPEN_END.search((self._tail + text)[-markup.MAX_OPEN_END :])
            self._tail = open_end[0] if open_end else ""

    def _seam(self) -> str:
        """A space, where the texts on either side of dropped markup could join into new markup."""
        return " " if self._tail else ""

    # Tags

    def _between(self, text: str, at: int) -> int:
        start = skip(_SPACE, text, at)
        self._gap = (self._gap + text[at:start])[:_MAX_GAP]
        turn, ahead = self._turn, text[start : start + markup.MAX_OPEN_END]
        if ahead.startswith(THINK_CLOSE):
            if turn.in_reasoning:
                self._gap = self._tail = ""
            turn.close_reasoning()
            return start + len(THINK_CLOSE)
        if (found := markup.PROSE_END.match(ahead)) and found["dsml"]:
            self._state = self._tag
        elif not ahead or markup.OPEN_END.match(ahead):
            return self._hold(text, start)
        elif ahead[0] == "{" and turn.call and turn.call.empty:
            self._call, self._scanner, self._state = turn.call, Scanner(), self._json_body
            self._call.open_body()
        else:
            turn.resume_prose()
            self._say(self._gap or self._seam())
            self._state = self._prose
        return start

    def _tag(self, text: str, at: int) -> int:
        tag = markup.read_tag(text, at)
        if tag is None:
            return self._hold(text, at)
        call = self._turn.call
        if call is None or tag.kind != "parameter" or tag.closing or tag.self_closing:
            self._turn.tag(tag)
            self._gap, self._state = "", self._between
            return tag.end
        self._call, self._marker = call, tag.marker
        flag = tag.attributes.get("string")
        if call.open_parameter(tag.attributes.get("name", ""), flag and flag.lower()):
            call.write('"')
            self._state = self._string
        else:
            self._state = self._value_start
        return tag.end

    def _value_end(self, text: str, at: int) -> int:
        at = skip(_SPACE, text, at)
        if at < len(text) and text[at] != "<":
            raise Unreadable(Fault.GARBLED)
        tag = markup.read_tag(text, at)
        if tag is None:
            return self._hold(text, at)
        if tag.kind != "parameter" or not tag.closing:
            raise Unreadable(Fault.UNCLOSED_TAG)
        self._state = self._between
        return tag.end

    # Values

    def _raw_extent(self, text: str, at: int) -> tuple[int, bool]:
        """How far a raw value is sure to reach, and whether its own marker stands there."""
        while text.find("DSML", at) >= 0 and (found := markup.VALUE_MARKER.search(text, at)):
            if found.end() == len(text) and text[-2] == "L":
                break  # Another bar may follow.
            if found["marker"] == self._marker:
                return found.start(), True
            at = found.end()
        open_end = markup.VALUE_OPEN_END.search(text, max(at, len(text) - markup.MAX_OPEN_END))
        return open_end.start() if open_end else len(text), False

    def _string(self, text: str, at: int) -> int:
        end, ended = self._raw_extent(text, at)
        self._call.write(quoted(text[at:end])[1 : None if ended else -1])
        if ended:
            self._state = self._value_end
            return end
        if self._call.streaming and not self._turn.in_reasoning:
            self._within = self._marker
        return self._hold(text, end)

    def _value_start(self, text: str, at: int) -> int:
        start = skip(_SPACE, text, at)
        self._parts.append(text[at:start])
        if start < len(text):
            self._scanner = Scanner()
            self._state = self._json_value if self._call.opens_json(text[start]) else self._undecided
        return start

    def _undecided(self, text: str, at: int) -> int:
        end, ended = self._raw_extent(text, at)
        self._parts.append(text[at:end])
        if not ended:
            return self._hold(text, end)
        self._call.write_undecided(self._take_parts())
        self._state = self._value_end
        return end

    def _json_value(self, text: str, at: int) -> int:
        return self._json(text, at, self._call.write, "", self._value_end)

    def _json_body(self, text: str, at: int) -> int:
        return self._json(text, at, self._call.write_body, "}", self._between)

    def _json(
        self, text: str, at: int, write: Callable[[str], None], keep: str, then: Callable[[str, int], int]
    ) -> int:
        end = self._scanner.advance(text, at)
        piece = text[at:end]
        self._parts.append(piece)
        if self._scanner.ended:
            write(piece.removesuffix(keep))
            load_scanned(self._take_parts())
            self._state = then
            return end
        write(piece)
        if self._scanner.in_string and self._call.streaming and not self._turn.in_reasoning:
            self._within = "json"
        return self._hold(text, end)

    def _take_parts(self) -> str:
        parts, self._parts = self._parts, []
        return "".join(parts)
