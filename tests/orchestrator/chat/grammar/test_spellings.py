"""Schemas as pydantic and zod write them, answered at random under their grammars."""

import datetime
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, SecretStr, create_model

from orchestrator.chat.conversation import ResponseFormat, ToolChoice
from orchestrator.chat.events import Malformed, MalformedKind
from orchestrator.config.errors import InvalidRequest
from tests.support.dsml import block
from tests.support.grammars import REQUIRED, parsed, read, request, shape, small, string

ZOD = [
    json.loads(line)
    for line in (pathlib.Path(__file__).parents[3] / "data/zod_schemas.jsonl").read_text().splitlines()
]


class Side(enum.StrEnum):
    PORT = "port"
    STARBOARD = "starboard"


class Anchor(BaseModel):
    kind: Literal["anchor"] = "anchor"
    deep: bool = False


class Buoy(BaseModel):
    kind: Literal["moor"] = "moor"
    to: Literal["buoy"] = "buoy"


class Quay(BaseModel):
    kind: Literal["moor"]
    to: Literal["quay", "pier"]
    side: Side | None = None


class Leg(BaseModel):
    kind: Literal["leg"] = "leg"
    then: "Annotated[Leg | Anchor, Field(discriminator='kind')]"


Moor = Annotated[Buoy | Quay, Field(discriminator="to")]
Stop = Annotated[Anchor | Moor, Field(discriminator="kind")]
PYDANTIC = {
    "tagged": Stop,
    "optional_tagged": Stop | None,
    "recursive_tagged": Leg,
    "tagged_by_key": dict[Annotated[str, Field(pattern="^[a-z]{9}$")], Stop],
    "path": pathlib.Path,
    "bytes": bytes,
    "secret": SecretStr,
    "uuid": uuid.UUID,
    "address": ipaddress.IPv4Address,
    "date": datetime.date,
    "tuple": tuple[Side, Stop],
    "by_enum": dict[Side, bool],
    "by_literal": dict[Literal["a", "b"], Stop],
    "free": dict[str, Any],
    "bounded": Annotated[int, Field(gt=0, le=10, multiple_of=5)],
}
CHOICES = ToolChoice(parallel=False), ToolChoice("required", parallel=False), ToolChoice("required", "a")


def reported_beyond_the_grammar(conversation, schema, text):
    """No grammar keeps a key of a map from coming twice, or every number within a double."""
    *_, last = parsed(conversation, text) or [None]
    if not isinstance(last, Malformed):
        return False
    if last.kind is MalformedKind.DUPLICATE_PARAMETER:
        return '"additionalProperties": {' in json.dumps(schema)
    return last.kind is MalformedKind.INVALID_JSON and bool(re.search(r"\d[eE]\+?\d{3}", text))


def answers(schema, seeds):
    """Under each tool choice, strict or not, and then as a response."""
    for seed in seeds:
        choice = CHOICES[seed % 3]
        conversation = request({"a": schema}, choice, strict=choice.mode == "auto" or seed % 2 == 1)
        text = small().walk(small().matcher(conversation), seed)
        if not reported_beyond_the_grammar(conversation, schema, text):
            yield from (call["arguments"] for call in read(conversation, text)["calls"])
        if seed % 3 == 1:
            conversation = request({}, response_format=ResponseFormat(schema))
            yield json.loads(small().walk(small().matcher(conversation), seed))


SEEDS = [range(1, 2), pytest.param(range(2, 26), marks=pytest.mark.full)]


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_accepts_what_a_random_model_writes_for_its_schema(name, seeds):
    model = create_model("Arguments", p=PYDANTIC[name])
    written = list(answers(model.model_json_schema(), seeds))
    assert written
    for value in written:
        model.model_validate_json(json.dumps(value))


def ascii_pattern(validator, pattern, value, schema):
    """By default Python takes some control characters for spaces, which JSON Schema does not."""
    if isinstance(value, str) and not re.search(pattern, value, re.ASCII):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def without_nullable(schema):
    if isinstance(schema, list):
        return [without_nullable(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {key: without_nullable(part) for key, part in schema.items() if key != "nullable"}
    return {"anyOf": [plain, {"type": "null"}]} if schema.get("nullable") else plain


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("case", ZOD, ids=lambda case: f"{case['name']}-{case['target']}")
def test_a_random_model_keeps_to_a_schema_from_zod(case, seeds):
    draft = jsonschema.validators.validator_for(case["schema"], jsonschema.Draft4Validator)
    draft = jsonschema.validators.extend(draft, {"pattern": ascii_pattern})
    written = list(answers(case["schema"], seeds))
    assert written
    for value in written:
        draft(without_nullable(case["schema"])).validate(value)


EMAIL = next(case for case in ZOD if case["name"] == "email_with_look_ahead")["schema"]["properties"]["p"]
NULLABLE = {"type": "integer", "nullable": True}


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        (NULLABLE, None, "a"),
        (NULLABLE | {"nullable": False}, 1, None),
        ({"enum": ["a"], "nullable": True}, None, "b"),
        ({"$ref": "#/$defs/n", "nullable": True}, None, "b"),
        ({"allOf": [shape(a=NULLABLE), {"type": "object"}]}, {"a": None}, {"a": "b"}),
        ({"type": "object", "properties": {}}, {"any": [1]}, []),
        ({"type": "object", "properties": {}, "additionalProperties": False}, {}, {"any": 1}),
        (string(format="path", maxLength=3), "a/b", "a/bc"),
        (string(format="duration"), "PT1H", "an hour"),
        (string(format="date"), "2028-02-29", "2027-02-29"),
        (string(format="date-time"), "2000-02-29T08:00:00Z", "2100-02-29T08:00:00Z"),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "integer", "maximum": 0, "exclusiveMaximum": False}, 0, 1),
        ({"type": "array", "items": [string()], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"type": "array", "prefixItems": [string(), NULLABLE], "minItems": 1}, ["a", None, []], []),
        (
            {"items": string(format="ends_with", allOf=[{"pattern": r"^a\/.*"}, {"pattern": r"\.py$"}])},
            ["a/b.py"],
            ["a/b"],
        ),
        (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-1.50", "-."),
        (EMAIL, "a.b@example.com", "a..b@example.com"),
        (EMAIL, "a@example.com", ".a@example.com"),
        (string(pattern=r"^(?=.*\d)(?!a|b$)\w+$"), "b1", "cd"),
        (string(pattern=r"^(?=.*\d)(?!a|b$)\w+$"), "1", "a1"),
        (string(pattern="(?i)^ab$|^cd$"), "CD", "cde"),
    ],
)
def test_what_a_spelling_admits(part, good, bad):
    schema = shape(p=part) | {"$defs": {"n": {"type": "integer"}}}
    call, response = request({"a": schema}, strict=True), request({}, response_format=ResponseFormat(schema))
    for value, admitted in (({"p": good}, True), ({"p": bad}, False)):
        assert small().admits(call, block([("a", value)])) is admitted
        assert small().admits(response, json.dumps(value)) is admitted


def test_a_tool_with_empty_properties_takes_no_arguments():
    conversation = request({"a": {"type": "object", "properties": {}}}, REQUIRED)
    assert small().admits(conversation, block([("a", {})]))
    assert not small().admits(conversation, block([("a", {"any": 1})]))


PAIR = shape(n={"type": "integer"})


@pytest.mark.parametrize(
    ("part", "cause", "good", "bad"),
    [
        ({"type": "array", "items": PAIR, "uniqueItems": True}, "uniqueItems", [{"n": 1}], [{"n": "a"}]),
        (string(pattern="a(?=b)", maxLength=2), "look-around", "ab", "abc"),
        ({"oneOf": [PAIR, shape(m=string(pattern="a(?=b)"))]}, "oneOf", {"m": "ab"}, {"n": "a"}),
        ({"oneOf": [PAIR, shape(m=string())]}, "give them a tag", {"n": 1}, {"m": 1}),
        (PAIR | {"not": {"required": ["x"]}}, "not", {"n": 1}, {"n": "a"}),
        (
            PAIR | {"patternProperties": {"x(?=y)": {}}, "additionalProperties": False},
            "look-around",
            {"n": 1},
            {"n": "a"},
        ),
    ],
)
def test_without_strict_only_the_keyword_that_cannot_be_enforced_is_left_out(part, cause, good, bad):
    schema = shape(p=part)
    with pytest.raises(InvalidRequest, match=cause):
        small().matcher(request({}, response_format=ResponseFormat(schema)))
    lenient = request({}, response_format=ResponseFormat(schema, strict=False))
    assert small().admits(lenient, json.dumps({"p": good}))
    assert not small().admits(lenient, json.dumps({"p": bad}))
