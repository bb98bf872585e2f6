"""Small schemas whose grammars take llguidance minutes or gigabytes."""

from typing import Any

Schema = dict[str, Any]


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def patterns(first: int, last: int) -> list[Schema]:
    return [{"pattern": f"[a-z]{{{n}}}"} for n in range(first, last + 1)]


def keyed(count: int) -> Schema:
    return {"type": "object", "patternProperties": {f"^k{n}_": {"type": "integer"} for n in range(count)}}


ALL_OF = _object(p={"type": "string", "allOf": patterns(1, 40)})
PATTERN_PROPERTIES = _object(p=keyed(400))
REFERENCES = _object(**{f"p{n}": {"$ref": "#/$defs/e"} for n in range(400)}) | {
    "$defs": {"e": {"anyOf": [{"const": f"v{n}"} for n in range(3000)]}}
}


def disguised(salt: int = 0) -> Schema:
    """`ALL_OF` in groups, so that no count of a keyword's entries gives it away."""
    groups = [{"allOf": patterns(n, n + 4)} for n in range(1, 41, 5)]
    return _object(**{f"p{salt}": {"type": "string", "allOf": groups}})
