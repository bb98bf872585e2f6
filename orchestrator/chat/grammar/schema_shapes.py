"""Reshapes a JSON Schema into parts that a grammar can be written for."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.chat.grammar.lark import Unenforceable
from orchestrator.chat.grammar.schemas import referent
from orchestrator.chat.grammar.spellings import respelled

Schema = dict[str, Any]

MAX_PROPERTIES = 500
"""With many more, llguidance fails in mid-answer, or overflows its stack and ends the process."""
_TOO_WIDE = f"an object has more than {MAX_PROPERTIES} properties"

OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_WIDEST = 9 * 10**18
"""llguidance refuses bounds much past this, and generators of schemas write a type's own limits there."""
_NUMBER_KEYWORDS = _BOUNDS | {"multipleOf"}
_KEYWORDS_BY_TYPE = {
    "object": OBJECT_KEYWORDS - {"type"}
    | {"patternProperties", "minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"}
    | {"dependentRequired", "dependentSchemas", "dependencies"},
    "array": {"items", "minItems", "maxItems", "prefixItems", "additionalItems", "unevaluatedItems"}
    | {"uniqueItems", "contains", "minContains", "maxContains"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "boolean": set(),
    "null": set(),
}
_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependentRequired", "dependencies"}
"""Their keys are names, not keywords."""
_GENERAL = {
    "type",
    "enum",
    "const",
    "$ref",
    "$dynamicRef",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "then",
    "else",
}
_KEYWORDS = _GENERAL.union({"nullable"}, *_KEYWORDS_BY_TYPE.values())
_DROPPED_IN_TURN = (
    {"not", "if", "then", "else", "$dynamicRef", "propertyNames", "unevaluatedProperties", "unevaluatedItems"}
    | {"uniqueItems", "contains", "minContains", "maxContains", "additionalItems"}
    | {"dependentRequired", "dependentSchemas", "dependencies"},
    {"pattern", "multipleOf", "minProperties", "maxProperties"},
    {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"},
    _KEYWORDS - {"type"},
    {"type"},
)


def branches(schema: Any, root: Any, *, strict: bool) -> list[Schema]:
    """Simpler schemas whose union is `schema`, with only the keywords that constrain."""
    found: list[Schema] = []
    waiting: list[tuple[Any, tuple[str, ...]]] = [(schema, ())]
    """Each part, with the names that the unions around it require."""
    seen: dict[tuple[int, frozenset[str]], Any] = {}  # Holds each part, so that its id is not used again.
    while waiting:
        part, tags = waiting.pop()
        if part is False or (id(part), frozenset(tags)) in seen:
            continue
        seen[id(part), frozenset(tags)] = part
        if not isinstance(part, Mapping):
            if part is not True and strict:
                raise Unenforceable(f"{json.dumps(part)[:40]} is not a schema")
            part = {}
        part = _keywords(part, root)
        match sorted(part.items()):
            case [("$ref", reference)] if (target := referent(reference, root)) is not None:
                waiting.append((target, tags))
            case [("not", {} as negated)] if not negated:
                pass  # Nothing fits. Zod writes this for `undefined`.
            case [("anyOf", list(options))] | [("allOf" | "oneOf", [_] as options)]:
                waiting += [(option, tags) for option in reversed(options)]
            case [("anyOf", list(options)), ("required", [str(tag)])]:
                waiting += [(option, (*tags, tag)) for option in reversed(options)]
            case _ if _too_wide(part):
                if strict:
                    raise Unenforceable(_TOO_WIDE)
                found.append({"type": "object"})
            case _:
                if tags and isinstance(required := part.get("required", []), list):
                    part["required"] = [
                        *(tag for tag in dict.fromkeys(tags) if tag not in required),
                        *required,
                    ]
                found += _by_type(part)
    return _with_constants_joined(found)


def dereferenced(schema: Any, root: Any) -> Any:
    """What a schema that is only a `$ref` points at, so that all its uses can share their rules."""
    if isinstance(schema, Mapping) and schema.keys() & _KEYWORDS == {"$ref"}:
        target = referent(schema["$ref"], root)
        return schema if target is None else target
    return schema


def loosened(schema: Schema) -> Iterator[Schema]:
    """Ever wider schemas that contain this one, for a caller who can do without some of its keywords."""
    if "oneOf" in schema and "anyOf" not in schema:
        schema = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
        yield schema
    for dropped in _DROPPED_IN_TURN:
        if schema.keys() & dropped:
            # With the patterns goes what was said of the names that none of them matches.
            also = {"additionalProperties"} if "patternProperties" in schema.keys() & dropped else set()
            schema = {key: value for key, value in schema.items() if key not in dropped | also}
            yield schema


def is_plain_object(schema: Schema) -> bool:
    required = schema.get("required", [])
    return (
        schema.get("type") == "object"
        and schema.keys() <= OBJECT_KEYWORDS
        and isinstance(schema.get("properties", {}), Mapping)
        and isinstance(required, list)
        and all(isinstance(name, str) for name in required)
    )


def _too_wide(schema: Mapping[str, Any]) -> bool:
    listed = schema.get("properties"), schema.get("required")
    return any(isinstance(names, Mapping | list) and len(names) > MAX_PROPERTIES for names in listed)


def _keywords(schema: Mapping[str, Any], root: Any) -> Schema:
    return respelled({key: value for key, value in schema.items() if key in _KEYWORDS}, root)


def _by_type(schema: Schema) -> list[Schema]:
    kinds = schema.get("type", "object" if "properties" in schema else None)
    if kinds is None:
        return [schema]
    branches = []
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        relevant = _GENERAL | _KEYWORDS_BY_TYPE.get(str(kind), _KEYWORDS)
        branches.append({key: value for key, value in schema.items() if key in relevant} | {"type": kind})
    # An enum may leave one of the types without a value, so such a schema stays in one piece.
    return [schema] if len(branches) > 1 and len(schema.keys() & _GENERAL) > 1 else branches


def _with_constants_joined(branches: list[Schema]) -> list[Schema]:
    """An enum whose values have titles comes as a branch for each, and each would need a grammar."""
    others, constants = [], defaultdict(list)
    for branch in branches:
        if branch.keys() - {"type"} == {"const"} and isinstance(kind := branch.get("type", ""), str):
            constants[kind].append(branch["const"])
        else:
            others.append(branch)
    return others + [
        {"enum": values} | ({"type": kind} if kind else {}) for kind, values in constants.items()
    ]


def self_contained(schema: Schema, root: Any) -> Schema:
    """`schema`, with copies of the parts of `root` that it refers to."""
    names: dict[str, str] = {}
    definitions: Schema = {}

    def copy_keyword(keyword: str, value: Any) -> Any:
        if keyword in ("enum", "const"):
            return value
        if keyword in _MAPS and isinstance(value, Mapping):
            return {name: copy(part) for name, part in value.items()}
        if keyword in _BOUNDS and type(value) in (int, float):
            return max(value, -_WIDEST) if keyword.lower().endswith("minimum") else min(value, _WIDEST)
        return copy(value)

    def copy(part: Any) -> Any:
        if isinstance(part, list):
            return [copy(item) for item in part]
        if not isinstance(part, Mapping):
            return part
        if _too_wide(part := _keywords(part, root)):
            raise Unenforceable(_TOO_WIDE)
        result = {key: copy_keyword(key, item) for key, item in part.items()}
        if isinstance(reference := part.get("$ref"), str):
            if reference not in names:
                if (target := referent(reference, root)) is None:
                    raise Unenforceable(f"the $ref {reference!r} points at nothing in the schema")
                names[reference] = f"d{len(names)}"
                definitions[names[reference]] = copy(target)
            result["$ref"] = f"#/$defs/{names[reference]}"
        return result

    return {**copy(schema), "$defs": definitions}
