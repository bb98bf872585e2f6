"""The state machine that reads one answer, as it arrives, into events."""

import logging
import re
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring as quoted
from typing import cast

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.events import CallArguments, Content, Event, MalformedKind, Reasoning
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN
from orchestrator.chat.tool_formats.allowed_calls import AllowedCalls
from orchestrator.chat.tool_formats.dsml import tags
from orchestrator.chat.tool_formats.dsml.arguments import ArgumentsWriter
from orchestrator.chat.tool_formats.dsml.chunk_cache import CHUNK_CACHE, Effects, TextEvent
from orchestrator.chat.tool_formats.dsml.states import TRANSITIONS, ParserState
from orchestrator.chat.tool_formats.dsml.structure import AnswerStructure
from orchestrator.chat.tool_formats.errors import MalformedOutput
from orchestrator.chat.tool_formats.json_text import JsonScanner, load_scanned, skip

logger = logging.getLogger(__name__)

_SPACE = re.compile(r"[ \t\r\n]*")
_MAX_GAP = 64
_UNCACHED: Effects = {}
# Looking a member up in its class is slow, and these are named at every token of a JSON value.
_VALUE_END, _AFTER_TAG = ParserState.VALUE_END, ParserState.AFTER_TAG
_PLAIN = frozenset('<|｜"\\' + "".join(map(chr, range(32)))).isdisjoint
"""Whether a chunk has no character that means anything in prose or in a string."""


class DsmlParser:
    """Reads every dialect. See `OutputParser`.

    Each state has a method of its name, which takes the text and an offset, and returns the offset that it
    reached. It holds back whatever the next chunk could give another meaning, so chunking never matters.
    """

    _arguments: ArgumentsWriter

    def __init__(self, tools: Sequence[Tool], choice: ToolChoice, *, in_reasoning: bool) -> None:
        self._answer = AnswerStructure(AllowedCalls(tools, choice), in_reasoning)
        self._state = ParserState.START
        self._read_on: Callable[[str, int], int] = self._start
        """The state's method."""
        self._held = ""
        self._tail = ""
        """The end of the prose sent so far, if it is the start of some markup."""
        self._has_content = False
        """Whether the answer has begun, after which a think tag is text."""
        self._within: type[TextEvent] | None = None
        """The kind of text that the last chunk ended in, if the cache applies there."""
        self._effects = _UNCACHED
        self._scanner = JsonScanner()
        self._gap = ""
        """Whitespace since the last tag: content if prose follows."""
        self._marker = ""
        """What ends the open value, as its tag spelled it. Empty in prose and in JSON."""
        self._parts: list[str] = []
        """A value that is judged once it is whole."""

    def feed(self, text: str) -> list[Event]:
        effect = self._effects.get(text)
        if effect is None:
            return self._read(text)
        event, self._effects, self._held, self._tail = effect
        if event is None:
            return []
        if self._parts:  # Inside a value that is checked at its end.
            self._parts.append(event.text)
        return [event]

    def _read(self, chunk: str) -> list[Event]:
        if not chunk:
            return []
        if self._within and not self._held and _PLAIN(chunk):
            event = self._within(chunk)
            CHUNK_CACHE.add(self._effects, chunk, (event, self._effects, "", self._tail))
            if self._parts:
                self._parts.append(chunk)
            return [event]
        within, strings = self._within, self._scanner.strings
        text, self._held, self._within = self._held + chunk, "", None
        try:
            at = self._read_on(text, 0)
            stayed = within is self._within and at == len(text) and strings == self._scanner.strings
            while at < len(text):
                at = self._read_on(text, at)
        except Exception as error:
            self._fail(error)
        events, self._answer.events = self._answer.events, []
        table, self._effects = self._effects, _UNCACHED
        if self._within:
            self._effects = CHUNK_CACHE.at((self._within, self._marker, self._held, self._tail))
            if stayed:
                sent = cast(TextEvent, events[0]) if events else None
                CHUNK_CACHE.add(table, chunk, (sent, self._effects, self._held, self._tail))
        return events

    def finish(self, *, truncated: bool) -> list[Event]:
        held, answer = self._held, self._answer
        if self._state is not ParserState.ENDED:
            try:
                cut = tags.CUT_MARKER.search(held)
                in_tag = self._state is ParserState.TAG or bool(cut and (truncated or cut["letters"]))
                if self._state is ParserState.AFTER_TAG and held:
                    in_tag = True
                elif self._state in (ParserState.START, ParserState.PROSE) and not in_tag:
                    self._say(held)
                answer.end(truncated=truncated, in_tag=in_tag)
            except Exception as error:
                self._fail(error)
        self._end()
        events, answer.events = answer.events, []
        return events

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, MalformedOutput):
            logger.error("The DSML parser failed; the answer is reported as malformed", exc_info=error)
        self._answer.fail(error.kind if isinstance(error, MalformedOutput) else MalformedKind.INTERNAL)
        self._end()

    def _enter(self, state: ParserState) -> None:
        assert state in TRANSITIONS[self._state], (self._state, state)
        self._state, self._read_on = state, getattr(self, "_" + state)

    def _end(self) -> None:
        self._state, self._read_on = ParserState.ENDED, self._ended
        self._within, self._effects = None, _UNCACHED

    def _hold(self, text: str, at: int) -> int:
        self._held = text[at:]
        return len(text)

    def _ended(self, text: str, at: int) -> int:
        return len(text)

    # Prose

    def _start(self, text: str, at: int) -> int:
        ahead = text[at : at + len(THINK_OPEN)]
        if ahead == THINK_OPEN:
            self._answer.in_reasoning = True
            at += len(THINK_OPEN)
        elif THINK_OPEN.startswith(ahead):
            return self._hold(text, at)
        self._enter(ParserState.PROSE)
        return at

    def _prose(self, text: str, at: int) -> int:
        found = tags.PROSE_END.search(text, at)
        if found is None:
            open_end = tags.PROSE_OPEN_END.search(text, max(at, len(text) - tags.MAX_OPEN_END))
            end = open_end.start() if open_end else len(text)
            self._say(text[at:end])
            if self._answer.in_reasoning:
                self._within = Reasoning
            elif self._has_content:
                self._within = Content
            return self._hold(text, end)
        self._say(text[at : found.start()])
        if found["dsml"]:
            self._enter(ParserState.TAG)
            return found.start("dsml")
        if self._answer.in_reasoning and found[0] == THINK_CLOSE:
            self._answer.close_reasoning()
            self._tail = ""
            self._enter(ParserState.START)
        elif self._has_content and not self._answer.in_reasoning:
            self._say(found[0])
        else:
            self._say(self._spacer())
        return found.end()

    def _say(self, text: str) -> None:
        if text:
            self._answer.events.append(Reasoning(text) if self._answer.in_reasoning else Content(text))
            self._has_content = self._has_content or not (self._answer.in_reasoning or text.isspace())
            open_end = tags.OPEN_END.search((self._tail + text)[-tags.MAX_OPEN_END :])
            self._tail = open_end[0] if open_end else ""

    def _spacer(self) -> str:
        """A space, where the texts on either side of dropped markup could join into new markup."""
        return " " if self._tail else ""

    # Tags

    def _after_tag(self, text: str, at: int) -> int:
        start = skip(_SPACE, text, at)
        self._gap = (self._gap + text[at:start])[:_MAX_GAP]
        answer, ahead = self._answer, text[start : start + tags.MAX_OPEN_END]
        if ahead.startswith(THINK_CLOSE):
            if answer.in_reasoning:
                self._gap = self._tail = ""
            answer.close_reasoning()
            return start + len(THINK_CLOSE)
        if (found := tags.PROSE_END.match(ahead)) and found["dsml"]:
            self._enter(ParserState.TAG)
        elif not ahead or tags.OPEN_END.match(ahead):
            return self._hold(text, start)
        elif ahead[0] == "{" and answer.arguments and answer.arguments.empty:
            self._arguments, self._scanner = answer.arguments, JsonScanner()
            self._arguments.open_body()
            self._enter(ParserState.JSON_BODY)
        else:
            answer.resume_prose()
            self._say(self._gap or self._spacer())
            self._enter(ParserState.PROSE)
        return start

    def _tag(self, text: str, at: int) -> int:
        tag = tags.read_tag(text, at)
        if tag is None:
            return self._hold(text, at)
        arguments = self._answer.arguments
        if arguments is None or tag.kind != "parameter" or tag.closing or tag.self_closing:
            self._answer.tag(tag)
            self._gap = ""
            self._enter(ParserState.AFTER_TAG)
            return tag.end
        self._arguments, self._marker = arguments, tag.marker
        flag = tag.attributes.get("string")
        if arguments.open_parameter(tag.attributes.get("name", ""), flag and flag.lower()):
            arguments.write('"')
            self._parts = ['"']
            self._enter(ParserState.STRING_VALUE)
        else:
            self._enter(ParserState.VALUE_START)
        return tag.end

    def _value_end(self, text: str, at: int) -> int:
        at = skip(_SPACE, text, at)
        if at < len(text) and text[at] != "<":
            raise MalformedOutput(MalformedKind.GARBLED)
        tag = tags.read_tag(text, at)
        if tag is None:
            return self._hold(text, at)
        if tag.kind != "parameter" or not tag.closing:
            raise MalformedOutput(MalformedKind.UNCLOSED_TAG)
        self._marker = ""
        self._enter(ParserState.AFTER_TAG)
        return tag.end

    # Values

    def _raw_extent(self, text: str, at: int) -> tuple[int, bool]:
        """How far a raw value is sure to reach, and whether its own marker stands there."""
        while text.find("DSML", at) >= 0 and (found := tags.VALUE_MARKER.search(text, at)):
            if found.end() == len(text) and text[-2] == "L":
                break  # Another bar may follow.
            if found["marker"] == self._marker:
                return found.start(), True
            at = found.end()
        open_end = tags.VALUE_OPEN_END.search(text, max(at, len(text) - tags.MAX_OPEN_END))
        return open_end.start() if open_end else len(text), False

    def _string_value(self, text: str, at: int) -> int:
        end, ended = self._raw_extent(text, at)
        self._parts.append(quoted(text[at:end])[1 : None if ended else -1])
        self._arguments.write(self._parts[-1])
        if ended:
            self._arguments.raw_values.append(load_scanned(self._take_parts()))
            self._enter(ParserState.VALUE_END)
            return end
        if self._arguments.streaming and not self._answer.in_reasoning:
            self._within = CallArguments
        return self._hold(text, end)

    def _value_start(self, text: str, at: int) -> int:
        start = skip(_SPACE, text, at)
        self._parts.append(text[at:start])
        if start == len(text):
            return start
        if self._arguments.opens_json(text[start]):
            self._scanner, self._marker = JsonScanner(), ""
            self._enter(ParserState.JSON_VALUE)
        else:
            self._enter(ParserState.UNDECIDED_VALUE)
        return start

    def _undecided_value(self, text: str, at: int) -> int:
        end, ended = self._raw_extent(text, at)
        self._parts.append(text[at:end])
        if not ended:
            return self._hold(text, end)
        self._arguments.write_undecided(self._take_parts())
        self._enter(ParserState.VALUE_END)
        return end

    def _json_value(self, text: str, at: int) -> int:
        return self._json(text, at, self._arguments.write, "", _VALUE_END)

    def _json_body(self, text: str, at: int) -> int:
        return self._json(text, at, self._arguments.write_body, "}", _AFTER_TAG)

    def _json(self, text: str, at: int, write: Callable[[str], None], keep: str, then: ParserState) -> int:
        end = self._scanner.advance(text, at)
        piece = text[at:end]
        self._parts.append(piece)
        if self._scanner.ended:
            write(piece.removesuffix(keep))
            load_scanned(self._take_parts())
            self._enter(then)
            return end
        write(piece)
        if self._scanner.in_string and self._arguments.streaming and not self._answer.in_reasoning:
            self._within = CallArguments
        return self._hold(text, end)

    def _take_parts(self) -> str:
        parts, self._parts = self._parts, []
        return "".join(parts)
