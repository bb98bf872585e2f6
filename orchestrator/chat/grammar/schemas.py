"""Questions about a tool's JSON Schema, which may be of any shape, since a caller wrote it."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})

_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def referent(reference: Any, root: Any) -> Any:
    """What a `$ref` points at, or None unless it is a pointer into `root`."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, Mapping):
            root = root.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(root, list) and step.isdecimal() and len(step) < 10 and int(step) < len(root):
            root = root[int(step)]
        else:
            return None
    return root


def _parts(root: Any, *schemas: Any) -> list[Mapping[str, Any]]:
    """The schemas, and all that they combine or refer to, once each."""
    parts: dict[int, Mapping[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        part = waiting.pop()
        if isinstance(part, Mapping) and id(part) not in parts:
            parts[id(part)] = part
            waiting.append(referent(part.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(part.get(keyword))
    return list(parts.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class DeclaredParameters:
    """What a tool declares about its parameters."""

    def __init__(self, schema: Any) -> None:
        self._root = schema
        self.schemas: dict[str, list[Any]] = {}
        """By name, all that the schema says of each."""
        self.required: set[str] = set()
        for part in _parts(schema, schema):
            self.required.update(name for name in _listed(part.get("required")) if isinstance(name, str))
            if isinstance(properties := part.get("properties"), Mapping):
                for name, member in properties.items():
                    self.schemas.setdefault(name, []).append(member)
        for name in sorted(self.required):
            self.schemas.setdefault(name, [])

    def types(self, name: str) -> frozenset[str]:
        """The JSON types that the schema names for a parameter; empty if it names none."""
        named: list[Any] = []
        for part in _parts(self._root, *self.schemas.get(name, ())):
            named += ["number" if kind == "integer" else kind for kind in _listed(part.get("type"))]
            named += map(type_of, [part["const"]] if "const" in part else _listed(part.get("enum")))
        return frozenset(kind for kind in ALL_TYPES if kind in named)
