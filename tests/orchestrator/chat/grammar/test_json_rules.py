import json

import pytest

from orchestrator.chat.conversation import ResponseFormat, ToolChoice
from orchestrator.chat.grammar.schema_shapes import MAX_PROPERTIES
from orchestrator.config.errors import InvalidRequest
from tests.support.dsml import DIALECTS, block
from tests.support.grammars import (
    FORMATS,
    REQUIRED,
    SCHEMAS,
    read,
    real,
    request,
    shape,
    small,
    string,
    validate,
)


@pytest.mark.parametrize("walks", [2, pytest.param(40, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_random_model_that_must_call_gives_valid_calls(name, walks):
    schema = SCHEMAS[name][0]
    for seed in range(walks):
        conversation = request({name: schema}, REQUIRED, strict=seed % 4 in (0, 3), thinking=seed % 2 == 1)
        matcher = small().matcher(conversation, list(DIALECTS.values())[seed % 3])
        result = read(conversation, small().walk(matcher, seed))
        assert result["calls"] and not result["content"]
        for call in result["calls"]:
            validate(call["arguments"], schema)


@pytest.mark.parametrize("schema", [None, SCHEMAS["nested"][0], SCHEMAS["recursive"][0], {"type": "number"}])
def test_a_random_model_keeps_to_the_response_format(schema):
    for seed in range(8):
        conversation = request({}, thinking=seed % 2 == 1, response_format=ResponseFormat(schema))
        result = read(conversation, small().walk(small().matcher(conversation), seed))
        validate(json.loads(result["content"]), schema or {"type": "object"})


@pytest.mark.parametrize(
    "part",
    [
        string(minLength=20, maxLength=100_000),
        string(maxLength=2**53 - 1),
        string(pattern="^.{1,500}$"),
        string(pattern="example", minLength=1, maxLength=10_000),
        string(pattern=r"\S"),
        string(format="uri", minLength=1, maxLength=2083),
    ],
)
def test_long_bounds_stay_within_the_fuel_of_the_lexer(part):
    conversation = request({"a": shape(p=part)}, REQUIRED, strict=True)
    assert real().admits(conversation, block([("a", {"p": FORMATS["uri"]})]))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (string(pattern="b(?=a)"), "look-around"),
        (string(pattern="a/\nstart: ("), "unclosed group"),
        (string(pattern="^a$", const="b"), "no string fits its `pattern`"),
        (string(minLength=3, maxLength=2), "minLength is above"),
        (string(maxLength="3"), "whole numbers"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#/properties/p"}, "no value fits"),
        ({"type": "text"}, "text"),
        ({"enum": 3}, "enum"),
        ({"type": "object", "required": True}, "required"),
        ("string", "not a schema"),
    ],
)
def test_an_unenforceable_schema_is_refused_only_if_strict(part, cause):
    schemas = {"odd": shape(p=part, n={"type": "integer"})}
    with pytest.raises(InvalidRequest, match=f"tool 'odd': parameter 'p': .*{cause}"):
        small().matcher(request(schemas, strict=True))
    conversation = request(schemas, REQUIRED)
    for call in read(conversation, small().walk(small().matcher(conversation), 0))["calls"]:
        validate(call["arguments"], shape(p={}, n={"type": "integer"}))


def wide(count):
    return shape(optional={f"p{i}": {"type": "integer"} for i in range(count)})


@pytest.mark.parametrize(("count", "choice"), [(100, ToolChoice()), (4000, ToolChoice()), (4000, REQUIRED)])
def test_a_tool_may_have_any_number_of_parameters_unless_it_is_strict(count, choice):
    assert small().admits(request({"a": wide(count)}, choice), block([("a", {"p99": 1, "p7": 2})]))


def test_the_widest_strict_object_works_and_a_wider_one_is_refused():
    conversation = request({"a": wide(MAX_PROPERTIES)}, strict=True)
    assert small().admits(conversation, block([("a", {"p7": 1, "p499": 2})]))
    too_wide = wide(MAX_PROPERTIES + 1)
    for schema in (too_wide, shape(p={"allOf": [too_wide, {"type": "object"}]})):
        with pytest.raises(InvalidRequest, match="more than 500 properties"):
            small().matcher(request({"a": schema}, strict=True))


def test_references_cannot_make_the_work_quadratic():
    def schema(uses):
        definitions = {"$defs": {"e": {"enum": [f"{i:0100}" for i in range(100)]}}}
        return shape(**{f"p{i}": {"anyOf": [{"$ref": "#/$defs/e"}]} for i in range(uses)}) | definitions

    small().matcher(request({"a": schema(20)}, REQUIRED))
    with pytest.raises(InvalidRequest, match="too many times"):
        small().matcher(request({"a": schema(500)}, REQUIRED))
