"""Which JSON types a tool's schema allows each parameter, and what that makes of a value written as text."""

from collections.abc import Mapping
from typing import Any

from orchestrator.chat.grammar.schemas import DeclaredParameters, referent, type_of
from orchestrator.chat.tool_formats.errors import MalformedOutput
from orchestrator.chat.tool_formats.json_text import WHITESPACE, load

Types = frozenset[str]
"""JSON Schema's names. Where `number` is one, so is `integer`."""

STRING: Types = frozenset({"string"})
_NAMES = ("string", "integer", "number", "boolean", "null", "array", "object")
_MAX_DEPTH = 64


class ValueTypes:
    def __init__(self, schema: Any) -> None:
        self.declared = DeclaredParameters(schema)
        self._root = schema
        self._known: dict[int, tuple[Any, Types | None]] = {}

    def of_parameter(self, name: str) -> Types:
        parts = self.declared.schemas.get(name)
        if not parts and isinstance(self._root, Mapping):
            parts = [self._root.get("additionalProperties")]
        return self._union(parts or [], 0) or STRING

    def of(self, schema: Any) -> Types:
        """Where the schema leaves the type open, text can stay a string."""
        return self._allowed(schema, 0) or STRING

    def _allowed(self, schema: Any, depth: int) -> Types | None:
        """None for any type."""
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return None
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, None  # What a `$ref` back to it gets.
            limits = [limit for limit in self._limits(schema, depth + 1) if limit is not None]
            types = frozenset.intersection(*limits) if limits else None
            self._known[id(schema)] = schema, types | {"null"} if types and schema.get("nullable") else types
        return self._known[id(schema)][1]

    def _limits(self, schema: Mapping[str, Any], depth: int) -> list[Types | None]:
        named = schema.get("type")
        names = {name for name in _NAMES if name in (named if isinstance(named, list) else [named])}
        limits = [
            frozenset(names | {"integer"} if "number" in names else names) or None,
            self._allowed(referent(schema.get("$ref"), self._root), depth),
        ]
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            limits.append(frozenset(map(exact_type, values)))
        for keyword in ("anyOf", "oneOf"):
            if isinstance(schema.get(keyword), list):
                limits.append(self._union(schema[keyword], depth))
        if isinstance(schema.get("allOf"), list):
            limits += [self._allowed(part, depth) for part in schema["allOf"]]
        return limits

    def _union(self, parts: list[Any], depth: int) -> Types | None:
        # Zod writes `undefined` as a schema that nothing fits.
        each = [self._allowed(part, depth) for part in parts if part not in (False, {"not": {}})]
        return frozenset().union(*(types or STRING for types in each)) if any(each) else None


def exact_type(value: Any) -> str:
    return "integer" if type_of(value) == "number" and value % 1 == 0 else type_of(value)


def retyped(text: str, types: Types) -> str | None:
    """`text` as JSON, if it is JSON of one of `types` other than a string."""
    try:
        kind = exact_type(load(text))
    except MalformedOutput:
        return None
    return text.strip(WHITESPACE) if kind in types and kind != "string" else None
