import json
import re

import jsonschema
import pytest
from pydantic import create_model

from orchestrator.chat.conversation import ResponseFormat, ToolChoice
from orchestrator.chat.tool_formats.registry import TOOL_FORMATS
from orchestrator.config.errors import InvalidRequest
from tests.orchestrator.chat.grammar.test_spellings import PYDANTIC, ZOD, without_nullable
from tests.support.grammars import REQUIRED, SCHEMAS, real, request, shape, string, validate
from tests.support.tagged import IN_TAGS, NAMES, model, read, written

TWO = {"a": shape(n={"type": "integer"}), "b": {}}
A, B, LACKING = ("a", {"n": 1}), ("b", {}), ("a", {})
HTML = "<p>\n  <a>x</a> </parameter> <b>"
UNIONS = shape(
    a={"anyOf": [string(), {"type": "integer", "minimum": 5}]},
    b={"anyOf": [string(maxLength=5), {"type": "null"}, {"type": "boolean"}]},
    c={"type": ["string", "array", "null"]},
    d=string(minLength=1),
    e=string(minLength=2, maxLength=40),
)
EXAMPLES = {name: pair for name, pair in SCHEMAS.items() if pair[1] is not None}
EXAMPLES["unions"] = UNIONS, {"a": "3 tides", "b": None, "c": ["x"], "d": HTML, "e": HTML}

every_format = pytest.mark.parametrize("name", NAMES)
every_vocabulary = pytest.mark.parametrize("markers", ["special", "added", "text"])


def admits(name, markers, conversation, text, **options):
    return model(name, markers).admits(conversation, text, TOOL_FORMATS[name], **options)


@every_format
@every_vocabulary
def test_what_is_admitted_and_what_is_not(name, markers):
    def calls(*pairs, content=""):
        return written(name, pairs, content)

    one = ToolChoice(parallel=False)
    for conversation, good, bad in [
        (request(TWO), calls(LACKING, content="Hi"), calls(("c", {}), content="Hi")),
        (request(TWO), '{"name": "Oban"}', calls(("c", {}))),
        (request(TWO, strict=True), calls(A), calls(LACKING)),
        (request(TWO, strict=True), calls(A, content="Hi"), calls(("a", {"n": "x"}))),
        (request(TWO, REQUIRED), calls(A), calls(LACKING)),
        (request(TWO, REQUIRED), "\n" + calls(B), calls(B, content="Hi")),
        (request(TWO, ToolChoice("required", "a")), calls(A), calls(B)),
        (request(TWO, REQUIRED), calls(B), calls(("b", {"n": 1}))),
        (request(TWO, ToolChoice("none")), "Hi", calls(A)),
        (request(TWO, one), calls(A), calls(A, B)),
        (request(TWO, thinking=True), "Hm</think>\n\n" + calls(A), "Hm</think>\n\n"),
        (request(TWO, thinking=True), "Hm</think>So", calls(A, content="Hm") + "</think>"),
        (request(TWO, response_format=ResponseFormat()), '{"name": "a", "b": "<think>"}', "Hi"),
    ]:
        assert admits(name, markers, conversation, good), good
        assert not admits(name, markers, conversation, bad), bad
    # Llama's template cannot write two calls into the next prompt.
    assert admits(name, markers, request(TWO), calls(A, B)) == (name != "llama3")


@every_format
@every_vocabulary
def test_a_model_may_open_its_own_think_block(name, markers):
    call = written(name, [A])
    for choice in (ToolChoice(), REQUIRED):
        conversation, thought = request(TWO, choice), f"\n<think>\nHm\n</think>\n\n{call}"
        assert admits(name, markers, conversation, thought, may_open=True)
        assert admits(name, markers, conversation, call, may_open=True)
        assert not admits(name, markers, conversation, "<think>Hm</think>\n", may_open=True)
        assert not admits(name, markers, conversation, thought)


@every_format
@pytest.mark.parametrize(("markers", "strict"), [("special", True), ("text", True), ("added", False)])
def test_well_formed_calls_are_never_overruled(name, markers, strict):
    for tool, (schema, arguments) in EXAMPLES.items():
        text = written(name, [(tool, arguments)], "Is 2 <3?")
        assert admits(name, markers, request({tool: schema}, strict=strict), text), text


@every_format
@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize("rounds", [1, pytest.param(25, marks=pytest.mark.full)])
def test_a_random_model_writes_calls_that_fit(name, markers, rounds):
    walker = model(name, markers)
    for tool, (schema, _) in EXAMPLES.items():
        conversation = request({tool: schema}, ToolChoice("required", tool), strict=True)
        matcher = walker.matcher(conversation, TOOL_FORMATS[name])
        for seed in range(rounds):
            text = walker.walk(matcher.deep_copy(), seed)
            result = read(name, text, {tool: schema})
            if result["outcome"] != "duplicate_parameter":  # No grammar rules that out for undeclared names.
                assert result["outcome"] == "ok", text
                [(_, arguments)] = result["calls"]
                validate(arguments, schema)


@pytest.mark.full
@pytest.mark.parametrize("name", ["hermes", *IN_TAGS])
def test_a_random_model_keeps_to_schemas_from_pydantic_and_zod(name):
    def answers(schema):
        for seed in range(6):
            conversation = request({"a": schema}, ToolChoice("required", "a"), strict=seed % 2 == 0)
            walker = model(name, "added")
            text = walker.walk(walker.matcher(conversation, TOOL_FORMATS[name]), seed)
            result = read(name, text, {"a": schema})
            # What is left to llguidance may hold a number that no double does.
            past_a_double = result["outcome"] == "invalid_json" and re.search(r"\d[eE]\+?\d{3}", text)
            if result["outcome"] != "duplicate_parameter" and not past_a_double:
                [(_, arguments)] = result["calls"]
                yield arguments

    for kind in PYDANTIC.values():
        declared = create_model("Arguments", p=kind)
        for arguments in answers(declared.model_json_schema()):
            declared.model_validate_json(json.dumps(arguments))
    for case in ZOD:
        draft = jsonschema.validators.validator_for(case["schema"], jsonschema.Draft4Validator)
        for arguments in answers(case["schema"]):
            # Python's `\s` takes in these characters, and JSON Schema's does not.
            if not re.search(r"\\u00(1[c-f]|85)", json.dumps(arguments)):
                draft(without_nullable(case["schema"])).validate(arguments)


@every_format
def test_a_random_model_that_may_call_is_always_read_whole(name):
    schemas, walker, counts = {"plain": SCHEMAS["plain"][0]}, model(name, "added"), set()
    matcher = walker.matcher(request(schemas, ToolChoice(parallel=False)), TOOL_FORMATS[name], may_open=True)
    for seed in range(12):
        text = walker.walk(matcher.deep_copy(), seed)
        result = read(name, text, schemas)
        assert result["outcome"] == "ok", text
        counts.add(len(result["calls"]))
    assert counts == {0, 1}


@pytest.mark.parametrize("name", IN_TAGS)
@pytest.mark.parametrize("markers", ["special", "text"])
def test_a_string_that_would_be_read_as_an_unfit_value_is_ruled_out(name, markers):
    conversation, fitting = request({"t": UNIONS}, strict=True), EXAMPLES["unions"][1]
    for change, admitted in [
        ({"a": 7}, True),
        ({"a": "3"}, False),
        ({"b": "nulls"}, True),
        ({"b": "longer"}, False),
        ({"d": ""}, False),
        ({"e": "x"}, False),
        ({"e": "x" * 41}, False),
    ]:
        assert admits(name, markers, conversation, written(name, [("t", fitting | change)])) == admitted, (
            change
        )


@pytest.mark.parametrize("name", IN_TAGS)
@pytest.mark.parametrize(
    ("schema", "cause"),
    [(shape(**{"a>b": string()}), "no tag can hold"), (TWO["a"] | {"minProperties": 1}, "minProperties")],
)
def test_what_tags_cannot_hold_is_refused_only_for_a_strict_tool(name, schema, cause):
    assert admits(name, "added", request({"a": schema}, REQUIRED), written(name, [A]))
    with pytest.raises(InvalidRequest, match=cause):
        admits(name, "added", request({"a": schema}, strict=True), "")


@pytest.mark.full
@every_format
def test_long_texts_in_a_real_vocabulary_stay_within_the_lexers_limits(name):
    page = "<html>\n<p>hello world, é</p> <tool_cal </thin\n</html>\n" * 50
    strings = {
        "free": string(),
        "some": string(minLength=1),
        "bounded": string(minLength=3, maxLength=20_000),
    }
    strings |= {"maybe": string(maxLength=20_000) | {"type": ["string", "null"]}}
    text = f"{page}</think>" + written(name, [("t", dict.fromkeys(strings, page))], page)
    assert real().admits(
        request({"t": shape(**strings)}, strict=True, thinking=True), text, TOOL_FORMATS[name]
    )


def test_qwen3_coder_may_leave_out_the_opening_wrapper():
    text = written("qwen3-coder", [A, B], "Hi").replace("<tool_call>\n", "", 1)
    assert admits("qwen3-coder", "added", request(TWO), text)


def test_a_name_that_no_call_can_hold_is_refused():
    with pytest.raises(InvalidRequest, match="angle bracket"):
        admits("glm", "added", request({"a<b": {}}), "")
