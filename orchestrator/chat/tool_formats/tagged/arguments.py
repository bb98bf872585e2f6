"""Reads the arguments of one call, as JSON or as parameters in tags, and sends them on as JSON."""

import json
import re
from json.encoder import encode_basestring as quoted

from orchestrator.chat.conversation import Tool
from orchestrator.chat.events import MalformedKind
from orchestrator.chat.tool_formats.errors import MalformedOutput
from orchestrator.chat.tool_formats.json_text import WHITESPACE, JsonScanner, load, load_scanned
from orchestrator.chat.tool_formats.swallowed import check_swallowed
from orchestrator.chat.tool_formats.tagged.patterns import exactly, patterns, value_end
from orchestrator.chat.tool_formats.tagged.reader import SPACE, EndOfText, Reader, Reading, Send
from orchestrator.chat.tool_formats.tagged.syntax import Parameters, Syntax
from orchestrator.chat.tool_formats.value_types import STRING, Types, ValueTypes, retyped

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
OPENERS = {"[": "array", "{": "object"}

_NAME = re.compile(r"[^<>\n]*")
_SCALAR = re.compile(r"[\w.+-]*")
_MAX_SCALAR = 128


def expect(reader: Reader, tag: str) -> Reading[None]:
    if tag:
        yield from reader.run(SPACE)
        if not (yield from reader.take(exactly(tag))):
            raise MalformedOutput(MalformedKind.GARBLED)


def read_name(reader: Reader) -> Reading[str]:
    yield from reader.run(SPACE)
    name = yield from reader.run(_NAME)
    if reader.at == len(reader.text):
        raise EndOfText
    return name.strip()


def read_json(reader: Reader, send: Send | None = None) -> Reading[str]:
    """One valid value's text."""
    if (yield from reader.next_character()) not in '"[{':
        text = yield from reader.run(_SCALAR)
        yield from reader.next_character()  # A number may have been cut short.
        load_scanned(text)
        if send:
            send(text)
        return text
    scanner, parts = JsonScanner(), []
    while True:
        start, reader.at = reader.at, scanner.advance(reader.text, reader.at)
        parts.append(reader.text[start : reader.at])
        if send and parts[-1]:
            send(parts[-1])
        if scanner.ended:
            load_scanned(text := "".join(parts))
            return text
        yield from reader.more()


def read_key(reader: Reader, *, first: bool) -> Reading[str | None]:
    """Reads up to an object's next value, and returns its key; or past the object's end, and returns None."""
    mark = yield from reader.next_character()
    reader.at += 1
    if mark not in ("{" if first else ",}"):
        raise MalformedOutput(MalformedKind.INVALID_JSON)
    if mark == "}":
        return None
    if (yield from reader.next_character()) == "}" and first:
        reader.at += 1
        return None
    key = json.loads((yield from read_json(reader)))
    if not isinstance(key, str) or (yield from reader.next_character()) != ":":
        raise MalformedOutput(MalformedKind.INVALID_JSON)
    reader.at += 1
    return key


class Arguments:
    """Sends JSON as early as it is certain. Only `close` sends the brace that lets it parse."""

    def __init__(self, tool: Tool, send: Send) -> None:
        self._types = ValueTypes(tool.parameters)
        self._send = send
        self._names: set[str] = set()

    def close(self) -> None:
        self._send("}" if self._names else "{}")

    def read_object(self, reader: Reader) -> Reading[None]:
        """An object, or one that is encoded again as a string, or null."""
        if (yield from reader.next_character()) != "{":
            inner = json.loads((yield from read_json(reader)))
            if inner in (None, ""):
                return
            if not isinstance(inner, str) or not isinstance(load(inner), dict):
                raise MalformedOutput(MalformedKind.INVALID_JSON)
            reader = Reader(inner, ended=True)
        while (name := (yield from read_key(reader, first=not self._names))) is not None:
            types = self._open(name)
            if (yield from reader.next_character()) == '"' and "string" not in types:
                self._send_json((yield from read_json(reader)), types)
            else:
                yield from read_json(reader, self._send)

    def read_parameters(self, reader: Reader, syntax: Syntax, tags: Parameters) -> Reading[None]:
        raw_values = []
        while True:
            yield from reader.run(SPACE)
            if (yield from reader.peek(patterns(syntax).tag)) != tags.key.open:
                break
            reader.at += len(tags.key.open)
            if not (name := (yield from read_name(reader))):
                raise MalformedOutput(MalformedKind.GARBLED)
            yield from expect(reader, tags.key.close)
            yield from expect(reader, tags.value.open)
            types = self._open(name)
            if "string" not in types and (yield from reader.next_character()) in OPENERS:
                yield from read_json(reader, self._send)
            else:
                raw_values.append((yield from self._read_raw(reader, syntax, tags, types)))
            yield from expect(reader, tags.value.close)
        check_swallowed(raw_values, self._names, self._types.declared, syntax.call.close)

    def _open(self, name: str) -> Types:
        if name in self._names:
            raise MalformedOutput(MalformedKind.DUPLICATE_PARAMETER)
        self._send(f"{', ' if self._names else '{'}{quoted(name)}: ")
        self._names.add(name)
        return self._types.of_parameter(name)

    def _send_json(self, text: str, types: Types) -> None:
        value = load(text)
        self._send((isinstance(value, str) and retyped(value, types)) or text.strip(WHITESPACE))

    def _read_raw(self, reader: Reader, syntax: Syntax, tags: Parameters, types: Types) -> Reading[str]:
        if tags.padding:
            yield from reader.take(exactly(tags.padding))
        value = _RawValue(types, self._send)
        yield from reader.until(value_end(syntax), value.add)
        whole = "".join(value.parts)
        text = PYTHON_CONSTANTS.get(whole.strip(WHITESPACE), whole) if tags.python_constants else whole
        if value.streaming:
            self._send('"')
        elif "string" in types:
            self._send(retyped(text, types) or quoted(whole))
        else:
            self._send_json(text, types)
        return whole


class _RawValue:
    """Streams a value from the moment that it can only be a string."""

    def __init__(self, types: Types, send: Send) -> None:
        self.parts: list[str] = []
        self.streaming = False
        self._types = types
        self._send = send
        self._head = ""

    def add(self, text: str) -> None:
        self.parts.append(text)
        if self.streaming:
            self._send(quoted(text)[1:-1])
        elif "string" in self._types and len(self._head) < _MAX_SCALAR:
            self._head += text[: _MAX_SCALAR - len(self._head)]
            may_be_json = OPENERS.get(self._head.lstrip(WHITESPACE)[:1]) in self._types
            if self._types == STRING or (len(self._head) == _MAX_SCALAR and not may_be_json):
                self.streaming = True
                self._send(quoted("".join(self.parts))[:-1])
