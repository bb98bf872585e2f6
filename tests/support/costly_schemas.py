"""Random schemas, many of them costly."""

from benchmarks.costly.schemas import disguised
from tests.support.grammars import shape

_PATTERNS = ["a.{30}", "[a-z]{9}", "^(a|b)*a(a|b){24}$", "((a{99}){99}){99}", r"\p{L}+\d", "(", "^x", "(?=a)"]
_NUMBERS = [0, 1, 3, 0.1, 1e-9, -1, 1000, 10**6, 2**31, 2**70, 1e308]
_COUNTS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
_JUNK = [None, True, False, "", "a", 7, [], [[]], {}, {"": None}, "\ud800"]
_TYPES = ["string", "integer", "number", "object", "array", "null", ["string", "null"]]


def random_schema(rng):
    """An object whose parts are large, recursive, contradictory or of the wrong type, in any mix."""

    def some(depth):
        return [part(depth + 1) for _ in range(rng.choice([1, 2, 3, 12] if depth < 2 else [1]))]

    def keyword(depth):
        flat = [
            lambda: {"type": rng.choice(_TYPES)},
            lambda: {"type": "string", "pattern": rng.choice(_PATTERNS)},
            lambda: {rng.choice([*_COUNTS, "minimum", "maximum", "multipleOf"]): rng.choice(_NUMBERS)},
            lambda: {"enum": [f"v{n}" for n in range(rng.choice([0, 2, 300]))]},
            lambda: {"$ref": rng.choice(["#", "#/$defs/a", "#/$defs/b", "#/$defs/b/allOf/0"])},
        ]
        nested = [
            lambda: {rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"]): some(depth)},
            lambda: {"properties": {f"p{n}": member for n, member in enumerate(some(depth))}},
            lambda: {"patternProperties": {rng.choice(_PATTERNS): member for member in some(depth)}},
            lambda: {rng.choice(["items", "additionalProperties"]): part(depth + 1)},
        ]
        if rng.random() < 0.02:
            return disguised()["properties"]["p0"]
        chosen = rng.choice(flat + nested * (depth < 3))()
        return dict.fromkeys(chosen, rng.choice(_JUNK)) if rng.random() < 0.05 else chosen

    def part(depth):
        return {name: value for _ in range(rng.randint(1, 2)) for name, value in keyword(depth).items()}

    return shape(p=part(0)) | {"$defs": {"a": part(1), "b": part(1)}}
