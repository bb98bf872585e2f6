"""Guesses, from a schema alone, what its grammar will cost and which keywords are to blame."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

MAX_ALL_OF_PATTERNS = 16
"""llguidance's memory can double with each pattern that a string must match."""
MAX_PATTERN_PROPERTIES = 100
"""llguidance proves of every two that no name matches both."""

_WEIGHTS = {
    "pattern": 200,
    "patternProperties": 200,
    "$ref": 100,
    "allOf": 100,
    "oneOf": 100,
    "format": 50,
    "anyOf": 10,
    "prefixItems": 10,
    "properties": 5,
    "enum": 1,
}
"""For each use of a keyword, or each of its entries. Only the ratios count."""
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_DATA = {"enum", "const", "default", "examples"}
_COSTLY_TEXTS = '"pattern', '"$ref"', '"allOf"', '"oneOf"'
_CHARACTERS_PER_COSTLY_TEXT = 1000


def estimate(schemas: str) -> int:
    """Ranks schemas by their JSON text, which is quick enough for an event loop."""
    return len(schemas) + _CHARACTERS_PER_COSTLY_TEXT * sum(map(schemas.count, _COSTLY_TEXTS))


def weights(schema: Any) -> Counter[str]:
    found: Counter[str] = Counter()
    for part in _subschemas(schema):
        for keyword, value in part.items():
            if keyword in _WEIGHTS:
                found[keyword] += _WEIGHTS[keyword] * (len(value) if isinstance(value, Mapping | list) else 1)
    return found


def blame(found: Counter[str]) -> str:
    """The end of a sentence that names the weightiest keyword or two, if there are any."""
    keywords = [f"`{keyword}`" for keyword, weight in found.most_common(2) if weight > found.total() / 10]
    return f", most likely because of {' and '.join(keywords)}" if keywords else ""


def excess(schema: Any) -> str | None:
    """What is wrong with a schema that is plainly too costly to give to llguidance."""
    for part in _subschemas(schema):
        all_of, keyed = part.get("allOf"), part.get("patternProperties")
        members = all_of if isinstance(all_of, list) else []
        if (
            sum(isinstance(member, Mapping) and "pattern" in member for member in members)
            > MAX_ALL_OF_PATTERNS
        ):
            return f"an `allOf` has more than {MAX_ALL_OF_PATTERNS} patterns"
        if isinstance(keyed, Mapping) and len(keyed) > MAX_PATTERN_PROPERTIES:
            return f"`patternProperties` has more than {MAX_PATTERN_PROPERTIES} patterns"
    return None


def _subschemas(schema: Any) -> Iterator[Mapping[str, Any]]:
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, Mapping):
            yield part
            for keyword, value in part.items():
                if keyword in _BY_NAME and isinstance(value, Mapping):
                    waiting += value.values()
                elif keyword not in _DATA:
                    waiting.append(value)
