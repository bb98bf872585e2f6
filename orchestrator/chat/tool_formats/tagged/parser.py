"""Reads one answer in any `Syntax`, as it arrives, into events."""

import json
import logging
import re
from collections.abc import Sequence

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Content,
    Event,
    Malformed,
    MalformedKind,
    Reasoning,
)
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN
from orchestrator.chat.tool_formats.allowed_calls import AllowedCalls
from orchestrator.chat.tool_formats.errors import MalformedOutput
from orchestrator.chat.tool_formats.tagged.arguments import Arguments, expect, read_json, read_key, read_name
from orchestrator.chat.tool_formats.tagged.patterns import ARGUMENT_KEYS, CALL_SEPARATOR, Pattern, patterns
from orchestrator.chat.tool_formats.tagged.reader import SPACE, EndOfText, Reader, Reading
from orchestrator.chat.tool_formats.tagged.syntax import NamedCall, Syntax

logger = logging.getLogger(__name__)

_LINE_BREAKS = re.compile(r"\n*")
_NUMBER = re.compile(r":\d{1,12}\Z")
_MAX_GAP = 64


class TaggedParser:
    """See `OutputParser`."""

    def __init__(
        self, syntax: Syntax, tools: Sequence[Tool], choice: ToolChoice, *, in_reasoning: bool
    ) -> None:
        self._syntax = syntax
        self._patterns = patterns(syntax)
        self._bare_call = self._patterns.bare_call if tools else None
        self._allowed = AllowedCalls(tools, choice)
        self._in_reasoning = in_reasoning
        self._has_content = False
        self._in_call = False
        self._events: list[Event] = []
        self._drafts: list[Event] = []
        """Calls in the think block, which count only if nothing follows them."""
        self._reader = Reader()
        self._reading: Reading[None] | None = self._answer()

    def feed(self, text: str) -> list[Event]:
        if self._reading is None:
            return []
        self._reader.add(text)
        try:
            next(self._reading)
        except StopIteration:
            self._reading = None
        except Exception as error:
            self._reading = None
            self._events.append(Malformed(self._kind_of(error), self._in_call and not self._drafts))
        events, self._events = self._events, []
        return events

    def finish(self, *, truncated: bool) -> list[Event]:
        self._reader.ended, self._reader.truncated = True, truncated
        return self.feed("")

    def _kind_of(self, error: Exception) -> MalformedKind:
        if isinstance(error, MalformedOutput):
            return error.kind
        if isinstance(error, EndOfText):
            return MalformedKind.TRUNCATED if self._reader.truncated else MalformedKind.EARLY_STOP
        logger.error("The %s parser failed; the answer is malformed", self._syntax.name, exc_info=error)
        return MalformedKind.INTERNAL

    # Prose

    def _answer(self) -> Reading[None]:
        reader = self._reader
        at_call = yield from self._reasoning()
        at_call = at_call or (yield from self._at_bare_call())
        while at_call or (yield from self._prose(self._patterns.content_end)):
            at_call, gap = False, (yield from self._calls())
            if gap is None:
                break
            if self._drafts:
                raise MalformedOutput(MalformedKind.DRAFT_CALL)
            if self._has_content:
                self._say(gap or " ")  # Without one, the texts on either side could join into a tag.
        if not reader.truncated:
            self._allowed.stop()
        elif self._drafts:
            raise EndOfText
        self._events += self._drafts

    def _reasoning(self) -> Reading[bool]:
        """Reads all that comes before the content. Returns whether a call has cut the think block short."""
        reader, has_reasoned = self._reader, False
        while True:
            if tag := (yield from self._peek(self._patterns.think)):
                reader.at += len(tag)
                self._in_reasoning = tag.endswith(THINK_OPEN)
                if self._in_reasoning and has_reasoned:
                    self._say("\n")  # Or the two blocks could join into a tag.
                yield from reader.run(_LINE_BREAKS)
            elif not self._in_reasoning:
                return False
            elif (end := (yield from self._prose(self._patterns.reasoning_end))) != THINK_CLOSE:
                return bool(end)
            else:
                has_reasoned = True

    def _prose(self, end: Pattern) -> Reading[str]:
        """Returns the markup that ends it, if any does."""
        reader = self._reader
        try:
            return (yield from reader.until(end, self._say))
        except EndOfText:
            rest, reader.at = reader.unread, len(reader.text)
            cut = rest.lstrip("\n")
            if reader.truncated and len(cut) > len("</") and self._patterns.content_end.start.match(cut):
                raise
            if rest:
                self._say(rest)
            return ""

    def _say(self, text: str) -> None:
        if self._in_reasoning:
            self._events.append(Reasoning(text))
        else:
            self._events.append(Content(text))
            self._has_content = True

    def _peek(self, pattern: Pattern) -> Reading[str]:
        """For a place where the answer may also end."""
        try:
            return (yield from self._reader.peek(pattern))
        except EndOfText:
            return ""

    def _at_bare_call(self) -> Reading[bool]:
        try:
            return bool(self._bare_call and (yield from self._reader.peek(self._bare_call)))
        except EndOfText:
            if self._reader.truncated and '"name"' in self._reader.unread:
                raise
            return False

    # Calls

    def _calls(self) -> Reading[str | None]:
        """Reads markup up to more prose, and returns the whitespace before that; None at the answer's end."""
        reader, syntax = self._reader, self._syntax
        wrapped = call_is_due = called = False
        while True:
            gap = yield from reader.run(SPACE)
            if reader.at == len(reader.text):
                if call_is_due or (wrapped and reader.truncated):
                    raise EndOfText
                return None
            tag = yield from reader.take(self._patterns.tag)
            if tag == syntax.call.open or (not tag and (yield from self._at_bare_call())):
                yield from self._call()
                call_is_due, called = False, True
            elif not tag:
                if wrapped:
                    raise MalformedOutput(MalformedKind.GARBLED)
                return gap[:_MAX_GAP]
            elif tag == syntax.wrapper.open:
                wrapped = call_is_due = True
            elif tag in (syntax.wrapper.close, THINK_CLOSE) and call_is_due:
                raise MalformedOutput(MalformedKind.EMPTY_BLOCK)
            elif called and tag in (syntax.wrapper.close, syntax.call.close, THINK_CLOSE, CALL_SEPARATOR):
                wrapped = wrapped and tag == syntax.call.close
                self._in_reasoning = self._in_reasoning and tag != THINK_CLOSE
            else:
                raise MalformedOutput(MalformedKind.ORPHAN_TAG)

    def _call(self) -> Reading[None]:
        if self._drafts and not self._in_reasoning:
            raise MalformedOutput(MalformedKind.DRAFT_CALL)
        body = self._syntax.body
        arguments = yield from (self._named_call(body) if isinstance(body, NamedCall) else self._json_call())
        if self._syntax.call.close:
            yield from self._closing_tag()
        arguments.close()
        self._send(CallEnd())
        self._in_call = False

    def _closing_tag(self) -> Reading[None]:
        """JSON shows by itself that it is whole, so after it the tag may be missing."""
        reader, syntax = self._reader, self._syntax
        yield from reader.run(SPACE)
        closed = syntax.parameters is None
        if closed and reader.at == len(reader.text) and not reader.truncated:
            return
        tag = yield from reader.peek(self._patterns.tag)
        if not tag:
            raise MalformedOutput(MalformedKind.GARBLED)
        if tag == syntax.call.close:
            reader.at += len(tag)
        elif tag != syntax.wrapper.close and not (closed and tag == syntax.call.open):
            raise MalformedOutput(MalformedKind.UNCLOSED_TAG)

    def _named_call(self, body: NamedCall) -> Reading[Arguments]:
        reader = self._reader
        name = (yield from read_name(reader)).removeprefix(body.prefix)
        yield from expect(reader, body.name_end)
        arguments = self._open(_NUMBER.sub("", name) if body.numbered else name)
        if body.parameters:
            yield from arguments.read_parameters(reader, self._syntax, body.parameters)
        elif (yield from reader.next_character()) != "<":
            yield from arguments.read_object(reader)
        return arguments

    def _json_call(self) -> Reading[Arguments]:
        reader, arguments = self._reader, None
        keys: set[str] = set()
        early = None
        """Arguments that came before the name."""
        if (first := (yield from reader.next_character())) != "{":
            raise MalformedOutput(MalformedKind.EMPTY_BLOCK if first == "<" else MalformedKind.GARBLED)
        while (key := (yield from read_key(reader, first=not keys))) is not None:
            key = "arguments" if key in ARGUMENT_KEYS else key
            if key in keys:
                raise MalformedOutput(MalformedKind.DUPLICATE_PARAMETER)
            keys.add(key)
            if key == "name":
                name = json.loads((yield from read_json(reader)))
                arguments = self._open(name if isinstance(name, str) else "")
            elif key == "arguments" and arguments:
                yield from arguments.read_object(reader)
            elif key == "arguments":
                early = yield from read_json(reader)
            elif key in ("type", "id"):
                yield from read_json(reader)
            else:  # Most likely an argument outside its object, which the call would silently lack.
                raise MalformedOutput(MalformedKind.GARBLED)
        if arguments is None:
            raise MalformedOutput(MalformedKind.UNKNOWN_TOOL)
        if early:
            yield from arguments.read_object(Reader(early + "}", ended=True))
        return arguments

    def _open(self, name: str) -> Arguments:
        arguments = Arguments(self._allowed.call(name), lambda text: self._send(CallArguments(text)))
        self._send(CallStart(name))
        self._in_call = True
        return arguments

    def _send(self, event: Event) -> None:
        (self._drafts if self._in_reasoning else self._events).append(event)
