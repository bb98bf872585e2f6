"""Turns the parameters of one call into the JSON of its arguments."""

import json
import re
from collections.abc import Callable
from json.encoder import encode_basestring as quoted
from typing import Any

from orchestrator.chat.events import MalformedKind
from orchestrator.chat.grammar.schemas import ALL_TYPES, type_of
from orchestrator.chat.tool_formats.errors import MalformedOutput
from orchestrator.chat.tool_formats.json_text import WHITESPACE, load
from orchestrator.chat.tool_formats.swallowed import check_swallowed
from orchestrator.chat.tool_formats.value_types import Types, ValueTypes, retyped

ENVELOPES = ("arguments", "input")
"""Names under which models wrap all of a call's arguments."""

_FIRST_KEY = re.compile(r'\{\s*"(\w*)"')
_HEAD = 64
_OPENERS = {'"': "string", "[": "array", "{": "object"}


class ArgumentsWriter:
    """Sends JSON as early as it is certain. Only `close` sends the brace that lets it parse."""

    def __init__(self, schema: Any, send: Callable[[str], None]) -> None:
        self.raw_values: list[str] = []
        self._value_types = ValueTypes(schema)
        self._parameters = self._value_types.declared
        self._send = send
        self._names: set[str] = set()
        self._types: frozenset[str] = frozenset()
        self._flagged = False
        self._misflagged = False
        """Whether a value is flagged as a string, although its schema allows none."""
        self._instead: Types | None = None
        """The types that a value may have, if a string is not one."""
        self._body_head: str | None = None
        """The start of a body that is one JSON object."""
        self._kept: list[str] | None = None
        """JSON held back because it may be an envelope, which only the end of the call tells."""

    @property
    def empty(self) -> bool:
        return not self._names and self._body_head is None

    @property
    def streaming(self) -> bool:
        return self._kept is None

    @property
    def has_required(self) -> bool:
        """An object that the model has closed, as the body or in an envelope, is whole."""
        if self._body_head is not None or self._parameters.required <= self._names:
            return True
        return self._kept is not None and self._unwrap(json.loads("".join(self._kept) + "}")) is not None

    def write(self, text: str) -> None:
        if self._kept is not None:
            self._kept.append(text)
        elif text:
            self._send(text)

    def open_parameter(self, name: str, flag: str | None) -> bool:
        """Returns whether the value is a raw string, whatever it holds."""
        if not name or flag not in ("true", "false", None) or self._body_head is not None:
            raise MalformedOutput(MalformedKind.GARBLED)
        if name in self._names:
            raise MalformedOutput(MalformedKind.DUPLICATE_PARAMETER)
        if self._names:
            self._release()
        elif self._is_envelope(name):
            self._kept = []
        self.write(f"{', ' if self._names else '{'}{quoted(name)}: ")
        self._names.add(name)
        allowed = self._value_types.of_parameter(name)
        self._instead = None if "string" in allowed or self._kept is not None else allowed
        self._misflagged = flag == "true" and self._instead is not None
        if flag == "true":
            return not self._misflagged
        self._types, self._flagged = self._parameters.types(name), flag is not None
        return not self._flagged and self._types == {"string"}

    def opens_json(self, first: str) -> bool:
        """Whether a value with this first character can only be a JSON string, array or object."""
        if first not in _OPENERS or self._misflagged or (first == '"' and self._instead):
            return False
        if self._flagged:
            return "string" not in self._types or _OPENERS[first] in self._types
        return bool(self._types) and "string" not in self._types

    def write_undecided(self, text: str) -> None:
        """Takes a whole value that may be JSON or a raw string, and lets the schema decide."""
        self.raw_values.append(text)
        if self._instead and self._misflagged:
            self.write(retyped(text, self._instead) or quoted(text))
            return
        try:
            kind = type_of(value := load(text))
        except MalformedOutput:
            if "string" not in self._types and (self._flagged or self._types):
                raise
            self.write(quoted(text))
            return
        types = self._types or ALL_TYPES
        if self._instead and kind == "string":
            self.write(retyped(value, self._instead) or text.strip(WHITESPACE))
        elif self._flagged or "string" not in types or (self._kept is not None and kind == "object"):
            self.write(text.strip(WHITESPACE))
        elif kind not in types:
            self.write(quoted(text))
        else:
            raise MalformedOutput(MalformedKind.AMBIGUOUS_VALUE)

    def open_body(self) -> None:
        self._body_head, self._kept = "", []

    def write_body(self, text: str) -> None:
        """Takes more of a body that is one JSON object, less its closing brace."""
        self.write(text)
        if self._body_head is not None and len(self._body_head) < _HEAD:
            self._body_head += text[: _HEAD - len(self._body_head)]
            key = _FIRST_KEY.match(self._body_head)
            if not self._is_envelope(key[1]) if key else len(self._body_head) == _HEAD:
                self._release()

    def close(self) -> None:
        if self._kept is None:
            check_swallowed(self.raw_values, self._names, self._parameters)
            self._send("{}" if self.empty else "}")
            return
        text = "".join(self._kept) + "}"
        inner = outer = json.loads(text)
        while (unwrapped := self._unwrap(inner)) is not None:
            inner = unwrapped
        self._send(text if inner is outer else json.dumps(inner))

    def _unwrap(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        if len(arguments) != 1:
            return None
        [(name, value)] = arguments.items()
        if not self._is_envelope(name):
            return None
        if isinstance(value, str) and value.lstrip(WHITESPACE).startswith("{"):
            value = load(value)
        return value if isinstance(value, dict) else None

    def _is_envelope(self, name: str) -> bool:
        return name in ENVELOPES and name not in self._parameters.schemas

    def _release(self) -> None:
        kept, self._kept = self._kept, None
        self.write("".join(kept or ()))
