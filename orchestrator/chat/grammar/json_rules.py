"""Grammar rules for JSON that fits a schema.

Objects, arrays, plain strings and plain numbers are written out here, because llguidance's own compiler fixes
the order of members, lets markup into strings, and admits numbers that no double holds. It gets the rest.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from orchestrator.chat.grammar import cost
from orchestrator.chat.grammar.lark import (
    Banned,
    LarkWriter,
    Unenforceable,
    check,
    either,
    lacking,
    literal,
    regex,
)
from orchestrator.chat.grammar.schema_shapes import (
    Schema,
    branches,
    dereferenced,
    is_plain_object,
    loosened,
    self_contained,
)
from orchestrator.chat.grammar.string_rules import (
    STRING_KEYWORDS,
    bounds,
    constraints,
    needs_own_rule,
    repeat,
)

# Runs of digits and whitespace are bounded, so that no model can stay in one for good.
_INTEGER = r"-?(0|[1-9]\d{0,39})"
_SCALARS = {
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.\d{1,40})?([eE](-\d{1,3}|\+?([01]?\d{1,2}|2[0-5]\d)))?",
    "boolean": "true|false",
    "null": "null",
}
_SPACE = r"( |\n[ \t]{0,40})?"
_ESCAPE = (
    r'\\["\\/bfnrt]|\\u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_TEXT = rf'([^"\\\x00-\x1f]|{_ESCAPE})*'
# One spelling for each key, so that a name that is taken cannot come back as an escape.
_KEY = r'"([^"\\\x00-\x1f]|\\["\\bfnrt])*"'
_UNESCAPED = r'[^"\\\x00-\x1f]*'
_LONGEST_TUPLE = 64
"""A longer chain of rules could overflow llguidance's stack."""
_QUOTE = literal('"')
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class JsonRules:
    def __init__(
        self, lark: LarkWriter, root: Any, *, strict: bool, banned: Banned, think: str | None = None
    ) -> None:
        """Unless `strict`, a part of the schema that cannot be enforced is left out.

        `banned` is kept out of strings, and `think` is a rule for the tokens that they may hold too.
        """
        self.strict = strict
        self._lark = lark
        self._root = root
        self._banned = banned
        self._clean = lark.terminal(lacking(banned.pattern))
        self._counted_character = rf'([^"\\\x00-\x1f{re.escape(banned.character)}]|{_ESCAPE})'
        self._think = think
        self._rules: dict[int, tuple[Any, str]] = {}

    def branches(self, schema: Any) -> list[Schema]:
        return branches(schema, self._root, strict=self.strict)

    def dereferenced(self, schema: Any) -> Any:
        return dereferenced(schema, self._root)

    def value(self, schema: Any) -> str:
        schema = self.dereferenced(schema)
        if id(schema) not in self._rules:
            name = self._lark.reserve()
            self._rules[id(schema)] = schema, name
            options = [self._branch(branch) for branch in self.branches(schema)]
            if not options and self.strict:
                raise Unenforceable("no value fits it")
            self._lark.define(name, " | ".join(options) or self._anything)
        return self._rules[id(schema)][1]

    def members(
        self,
        schema: Schema,
        member: Callable[[str, Any], str],
        extra: Callable[[Sequence[str], Any], str],
        comma: str,
    ) -> str:
        """An object's members in any order. Undeclared ones come only where the schema invites them."""
        properties, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", ()))
        others = schema.get("additionalProperties", True)
        invited = schema.get("additionalProperties", "properties" not in schema) is not False
        return self._lark.members(
            [member(name, properties.get(name, others)) for name in required],
            [
                member(name, part)
                for name, part in properties.items()
                if name not in required and part is not False
            ],
            extra([*properties, *required], others) if invited else None,
            comma,
        )

    def object(self, schema: Schema, reserved: Sequence[str] = ()) -> str:
        colon = regex(": ?")

        def member(name: str, part: Any) -> str:
            return self._lark.rule(f"{_key(name)} {colon} {self.value(part)}")

        def extra(taken: Sequence[str], part: Any) -> str:
            key = f"{regex(_KEY)} & {self._clean}"
            if names := [*taken, *reserved]:
                key += f" & ~{either(map(_key, names))}"
            return self._lark.rule(f"{self._lark.terminal(key)} {colon} {self.value(part)}")

        members = self.members(schema, member, extra, regex(f",{_SPACE}"))
        return self._lark.rule(" ".join([regex(r"\{" + _SPACE), members, regex(_SPACE + r"\}")]))

    def compiled(self, schema: Schema) -> str:
        """The rule that llguidance's compiler makes. Raises `Unenforceable`."""
        options = _OPTIONS | _unicode_escapes()
        if schema.keys() - {"properties"} == {"type", "patternProperties"}:  # As in `members`.
            schema = schema | {"additionalProperties": False}
        schema = self_contained(schema, self._root)
        body = "%json " + json.dumps(schema | {"x-guidance": options})
        self._lark.spend(body)
        if cause := cost.excess(schema):
            raise Unenforceable(cause)
        check(f"start: {body}", schema)
        return self._lark.rule(body)

    def _branch(self, schema: Schema) -> str:
        try:
            return self._written_out(schema) or self.compiled(schema)
        except Unenforceable:
            if self.strict:
                raise
        for wider in loosened(schema):
            if wider.keys() == {"anyOf"} and isinstance(wider["anyOf"], list):
                return self.value(wider)
            with suppress(Unenforceable):
                return self._written_out(wider) or self.compiled(wider)
        return self._anything

    def _written_out(self, schema: Schema) -> str | None:
        kind, keywords = str(schema.get("type")), schema.keys() - {"type"}
        if not schema:
            return self._anything
        if kind in _SCALARS and not keywords:
            return regex(_SCALARS[kind])
        if is_plain_object(schema):
            # Generators write empty `properties` for an object that may hold anything.
            return self.object({key: value for key, value in schema.items() if value or key != "properties"})
        if kind == "string" and keywords <= {"minLength", "maxLength"}:
            return self._string(*bounds(schema, "minLength", "maxLength"))
        if kind == "string" and keywords <= STRING_KEYWORDS and needs_own_rule(schema):
            return self._unescaped_string(schema)
        if kind == "array" and keywords <= {"prefixItems", "items", "minItems", "maxItems"}:
            first, items = schema.get("prefixItems", []), schema.get("items", True)
            if isinstance(first, list) and len(first) <= _LONGEST_TUPLE and isinstance(items, bool | Mapping):
                return self._array(first, items, *bounds(schema, "minItems", "maxItems"))
        return None

    @cached_property
    def _anything(self) -> str:
        return self.value({"type": ["object", "array", "string", "number", "boolean", "null"]})

    def _string(self, low: int, high: int | None) -> str:
        lark = self._lark
        if (low, high) != (0, None):
            return lark.terminal(f"{_QUOTE} {regex(self._counted_character + repeat(low, high))} {_QUOTE}")
        text = lark.terminal(f"{regex(_TEXT)} & {self._clean}")
        whole = lark.terminal(f"{_QUOTE} {text} {_QUOTE}")
        if not self._think:
            return whole
        start, end = lark.terminal(f"{_QUOTE} {text}"), lark.terminal(f"{text} {_QUOTE}")
        return lark.rule(f"{whole} | {start} {self._think} ({text} {self._think})* {end}")

    def _unescaped_string(self, schema: Schema) -> str:
        """A terminal cannot see through an escape."""
        text = " & ".join([regex(_UNESCAPED), *constraints(schema, self._banned)])
        check(f"start: TEXT\nTEXT: {text}", schema)
        return self._lark.terminal(f"{_QUOTE} ({text}) {_QUOTE}")

    def _array(self, first: Sequence[Any], items: Any, low: int, high: int | None) -> str:
        """`first` has a schema for each of the first items, and `items` is that of the rest."""
        if items is False:
            high = len(first) if high is None else min(high, len(first))
            if high < low:
                raise Unenforceable("minItems is above the number of items that it allows")
        first, comma, inner = (first or [items])[:high], regex(f",{_SPACE}"), ""
        if high is None or high > len(first):
            more = repeat(max(low - len(first), 0), high and high - len(first))
            inner = f"({comma} {self.value(items)}){more}"
        for index in reversed(range(len(first))):
            inner = f"{comma if index else ''} {self.value(first[index])} {inner}"
            inner = inner if index < low else self._lark.rule(f"({inner})?")
        return self._lark.rule(" ".join([regex(r"\[" + _SPACE), inner, regex(_SPACE + r"\]")]))


def _key(name: str) -> str:
    return literal(json.dumps(name, ensure_ascii=False))


@cache
def _unicode_escapes() -> dict[str, bool]:
    """llguidance 1.7, which vLLM pins, refuses this option. There, only control characters may be escaped."""
    option = {"json_allow_general_unicode_escapes": True}
    try:
        check(f"start: %json {json.dumps({'x-guidance': _OPTIONS | option})}")
    except Unenforceable:
        return {}
    return option
