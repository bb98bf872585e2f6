"""Respells what generators of schemas write, such as pydantic and zod, in keywords that a grammar has."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.chat.grammar.schemas import referent
from orchestrator.chat.grammar.string_rules import KNOWN_FORMATS

Schema = dict[str, Any]


def respelled(sent: Mapping[str, Any], root: Any) -> Schema:
    """The schema's own keywords, without those that bind nothing. Its subschemas stay as they are."""
    schema = {key: value for key, value in sent.items() if _binds(key, value)}
    if schema.pop("nullable", None) is True:  # OpenAPI 3.0.
        if schema.get("enum") == [None]:
            return {"type": "null"}
        return {"anyOf": [schema, {"type": "null"}]}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):  # Draft 4.
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("items"), list):  # A tuple in draft 7.
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", True)
    if "propertyNames" in schema and not schema.keys() & {"properties", "patternProperties"}:
        _name_the_keys(schema, root)
    tag = _tag(schema["oneOf"], root) if "oneOf" in schema and "anyOf" not in schema else None
    if tag is not None and isinstance(required := schema.get("required", []), list):
        # Without its tag, which may have a default, a value could fit two variants.
        schema["anyOf"] = schema.pop("oneOf")
        schema["required"] = required if tag in required else [tag, *required]
    return schema


def _binds(keyword: str, value: Any) -> bool:
    """Clients write null, or the default, for keywords that they do not use."""
    if value is None:
        return keyword == "const"
    if keyword == "format":  # An unknown one is only an annotation.
        return str(value) in KNOWN_FORMATS
    return (keyword, value) not in (("uniqueItems", False), ("propertyNames", {"type": "string"}))


def _name_the_keys(schema: Schema, root: Any) -> None:
    """A dictionary whose keys are an enum, or match a pattern."""
    names, values = _followed(schema["propertyNames"], root), schema.get("additionalProperties", True)
    if not isinstance(names, Mapping):
        return
    match {key: value for key, value in names.items() if key not in ("type", "title", "description")}:
        case {"enum": list(keys), **rest} if not rest and all(isinstance(key, str) for key in keys):
            schema["properties"] = dict.fromkeys(keys, values)
        case {"const": str(key), **rest} if not rest:
            schema["properties"] = {key: values}
        case {"pattern": str(pattern), **rest} if not rest:
            schema["patternProperties"] = {pattern: values}
        case _:
            return
    del schema["propertyNames"]
    schema["additionalProperties"] = False


def _tag(options: Any, root: Any) -> str | None:
    """The property whose value tells the options of a union apart."""
    if not isinstance(options, list) or len(options) < 2:
        return None
    tags = [_constants(option, root) for option in options]
    for name in tags[0]:
        if all(name in constants for constants in tags):
            values = [value for constants in tags for value in constants[name]]
            if len(set(values)) == len(values):
                return name
    return None


def _constants(option: Any, root: Any) -> dict[str, set[str]]:
    """The properties that every object of this option holds to listed values, with those as JSON."""
    variants, waiting, seen = [], [option], set()
    while waiting:
        part = _followed(waiting.pop(), root)
        if not isinstance(part, Mapping):
            return {}
        if id(part) in seen:
            continue
        seen.add(id(part))
        if part.get("nullable") is True:
            return {}
        if part.get("type") == "object" and isinstance(properties := part.get("properties"), Mapping):
            variants.append({name: _values(_followed(each, root)) for name, each in properties.items()})
        elif isinstance(inner := part.get("oneOf") or part.get("anyOf"), list):
            waiting += inner
        else:
            return {}
    return {
        name: set().union(*(variant[name] for variant in variants))
        for name in (variants[0] if variants else ())
        if all(variant.get(name) for variant in variants)
    }


def _values(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping) or schema.get("nullable") is True:
        return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return set()
    return {json.dumps(int(value) if type(value) is float and value % 1 == 0 else value) for value in values}


def _followed(schema: Any, root: Any) -> Any:
    if isinstance(schema, Mapping) and "$ref" in schema and schema.get("nullable") is not True:
        return referent(schema["$ref"], root)
    return schema
