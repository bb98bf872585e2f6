"""Grammar rules for a parameter's value in tags, where only the schema tells a string from JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from orchestrator.chat.grammar import cost
from orchestrator.chat.grammar.json_rules import JsonRules
from orchestrator.chat.grammar.lark import (
    ANYTHING,
    Banned,
    LarkWriter,
    Unenforceable,
    check,
    either,
    lacking,
    literal,
    regex,
)
from orchestrator.chat.grammar.schema_shapes import Schema
from orchestrator.chat.grammar.string_rules import bounds, constraints
from orchestrator.chat.tool_formats.tagged.arguments import PYTHON_CONSTANTS
from orchestrator.chat.tool_formats.tagged.patterns import after_value
from orchestrator.chat.tool_formats.tagged.syntax import Syntax
from orchestrator.chat.tool_formats.value_types import Types, ValueTypes, exact_type

NO_CHARACTER = "\x00"
"""For `Banned.character`, where a string of a bounded length may hold any."""

_COMBINING = {"enum", "const", "$ref", "$dynamicRef", "anyOf", "oneOf", "not", "if"}
_SMALL_COUNT = 8
_SPACE = r"[ \t\r\n]*"
_SCALARS = {
    "integer": r"-?\d+(\.\d+)?([eE][+-]?\d+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
}
_OPENERS = {"array": r"\[", "object": r"\{"}


class ValueRules:
    def __init__(
        self, lark: LarkWriter, syntax: Syntax, tokens: Mapping[str, str], quotable: str | None
    ) -> None:
        """`quotable` is a rule for the tokens that a free string may hold."""
        assert syntax.parameters
        self._lark = lark
        self._tags = tags = syntax.parameters
        self._quotable = quotable
        self._padding = literal(tags.padding) if tags.padding else ""
        self._close_token = tokens.get(tags.value.close)
        self._close = tags.padding + tags.value.close
        followers = "|".join(map(re.escape, after_value(syntax)))
        end = f"{re.escape(self._close)}|{re.escape(tags.value.close)}{_SPACE}({followers})"
        self._raw = lark.terminal(lacking(end))

    def value(self, rules: JsonRules, types: ValueTypes, schema: Any) -> str:
        """A value that fits as the parser reads it, with its padding and closing tag."""
        strings: list[Schema] = []
        others: list[Schema] = []
        words: list[Any] = []
        for branch in rules.branches(schema):
            kinds = types.of(branch)
            listed = [branch["const"]] if "const" in branch else branch.get("enum")
            if isinstance(listed, list) and branch.keys() <= {"type", "enum", "const"}:
                listed = [value for value in listed if exact_type(value) in kinds]
                words += [value for value in listed if not isinstance(value, list | dict)]
                if nested := [value for value in listed if isinstance(value, list | dict)]:
                    others.append({"enum": nested})
            elif branch in ({"type": "boolean"}, {"type": "null"}):
                words += [True, False] if "boolean" in kinds else [None]
            else:
                (strings if "string" in kinds else others).append(branch)
        if (
            any(branch.keys() <= {"type"} for branch in strings)
            and not any(branch.keys() - {"type"} for branch in others)
            and all(isinstance(word, str | None) for word in words)
        ):
            return self._free_string(self._raw)  # However the parser reads it, it fits.

        distinct = self._unlike_json(types.of(schema))
        ends = [self._string(branch, distinct, strict=rules.strict) for branch in strings]
        ends += [f"{rules.value(branch)} {self._closed()}" for branch in others]
        if texts := self._spellings(words):
            ends.append(self._closed(either(map(literal, texts))))
        if not ends and rules.strict:
            raise Unenforceable("no value fits it")
        return self._lark.rule(f"{self._padding} {either(ends)}") if ends else self._free_string(self._raw)

    def _closed(self, text: str = "") -> str:
        """The terminal `text`, then the end of the value."""
        if self._close_token is None:
            return self._lark.terminal(f"{text} {literal(self._close)}")
        text = f"{text} {self._padding}".strip()
        return f"{self._lark.terminal(text) if text else ''} {self._close_token}"

    def _free_string(self, first: str) -> str:
        """`first` is a terminal for the text up to the first token that is quoted."""
        forms = [self._closed(first)]
        if self._quotable:
            forms.append(
                f"{first} {self._quotable} ({self._raw} {self._quotable})* {self._closed(self._raw)}"
            )
        return self._lark.rule(either(forms))

    def _spellings(self, words: list[Any]) -> list[str]:
        texts = [json.dumps(word) for word in words if not isinstance(word, str)]
        if self._tags.python_constants:
            texts += [python for python, text in PYTHON_CONSTANTS.items() if text in texts]
        texts += [word for word in words if isinstance(word, str)]
        return [text for text in dict.fromkeys(texts) if self._tags.value.close not in text]

    def _unlike_json(self, allowed: Types) -> list[str]:
        """A terminal, if one is needed, for the strings that the parser will not take for another type."""
        end = f"({re.escape(self._close[0])}(?s:.*))?"
        forms = [f"({_SCALARS[kind]}){_SPACE}{end}" for kind in _SCALARS if kind in allowed]
        forms += [f"{_OPENERS[kind]}(?s:.*)" for kind in _OPENERS if kind in allowed]
        return ["~" + regex(f"{_SPACE}({'|'.join(forms)})")] if forms else []

    def _string(self, schema: Schema, distinct: list[str], *, strict: bool) -> str:
        try:
            also = schema.get("allOf", [])
            parts = [schema]
            # Zod writes each further pattern as a part.
            for part in also if isinstance(also, list) else [None]:
                if not isinstance(part, Mapping) or not part.keys() <= {"type", "pattern"}:
                    raise Unenforceable("a string in tags can be held only to an `allOf` of patterns")
                parts.append(dict(part))
            if cause := cost.excess(schema):
                raise Unenforceable(cause)
            if others := schema.keys() & _COMBINING:
                raise Unenforceable(f"a string in tags cannot be held to `{min(others)}`")
            if any(constraints(part, Banned("", NO_CHARACTER)) for part in parts):
                return self._constrained(schema, parts, distinct)
        except Unenforceable:
            if strict:
                raise
        return self._free_string(self._lark.terminal(" & ".join([self._raw, *distinct])))

    def _constrained(self, schema: Schema, parts: list[Schema], distinct: list[str]) -> str:
        """The closing tag must be kept out of the string, and llguidance cannot both count and lack."""
        low, high = bounds(schema, "minLength", "maxLength")
        counted = high is not None or low > _SMALL_COUNT
        lazy = counted and not schema.keys() & {"pattern", "format", "allOf"}
        banned = Banned("", "<" if counted and not lazy else NO_CHARACTER)
        terminals = [terminal for part in parts for terminal in constraints(part, banned)]
        check(f"start: VALUE\nVALUE: {' & '.join(terminals)}", schema)
        if not counted:
            terminals.append(self._raw)
        elif lazy and low:
            early = regex(f"(?s:.{{0,{low - 1}}})")
            terminals.append(f"~({early} {literal(self._close)} {ANYTHING})")
        text = f"({' & '.join([*terminals, *distinct])})"
        if not lazy:
            return self._closed(text)
        # A lazy lexeme ends at its first match, which is the first closing tag.
        name = self._lark.reserve()
        self._lark.spend(text)
        self._lark.define(f"{name}[lazy]", f"{text} {literal(self._close)}")
        return either([name, self._closed(text)]) if self._close_token else name
