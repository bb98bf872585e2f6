import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.chat.conversation import Conversation, Message, ResponseFormat, Tool, ToolCall, ToolChoice
from orchestrator.chat.grammar.schema_shapes import MAX_PROPERTIES
from orchestrator.chat.tool_formats.dsml.dialects import MARKER, THINK_CLOSE, THINK_OPEN, V4
from orchestrator.chat.tool_formats.dsml.grammar import answer_grammar
from orchestrator.chat.tool_formats.dsml.parser import Parser
from orchestrator.chat.tool_formats.dsml.replay import reading
from orchestrator.config.errors import InvalidRequest
from tests.support.dsml import CASES, DIALECTS, block, checked, deepseek_tokenizer

EOS = "<｜end▁of▁sentence｜>"
REQUIRED = ToolChoice("required")


def shape(*, optional=None, **required):
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def string(**constraints):
    return {"type": "string", **constraints}


TREE = shape(
    value={"type": "integer"}, optional={"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
)
FORMATS = {
    "date": "2028-02-29",
    "date-time": "2027-03-31T06:00:00.5+01:00",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "email": "a.b@example.com",
    "uri": "https://example.com/a?b=%20#c",
}
# Each schema, with arguments that fit it, in an order of the model's own choosing.
SCHEMAS = {
    "plain": (
        shape(body=string(), optional={"n": {"type": "number"}, "on": {"type": "boolean"}}),
        {"n": -5.5e-10, "body": '<p>"a" </think> |DSML| 港\n</p>.'},
    ),
    "none": ({}, {}),
    "enums": (
        shape(
            a={"enum": ["x", "xy", "", 3, None]},
            b={"const": 'q"/\\'},
            c={"type": ["string", "null"], "enum": ["u"]},
        ),
        {"c": "u", "a": "xy", "b": 'q"/\\'},
    ),
    "strings": (
        shape(
            a=string(minLength=2, maxLength=4), b=string(pattern=r"^[A-Z]{2}/\d+$|^-$"), c=string(pattern="x")
        ),
        {"a": "港\n<", "b": "AB/12", "c": "axb"},
    ),
    "formats": (shape(optional={name: string(format=name) for name in FORMATS}), FORMATS),
    "ranges": (
        shape(a={"type": "integer", "minimum": -3, "maximum": 9}, b={"type": "number", "minimum": 0}),
        {"a": -3, "b": 0.25},
    ),
    "nested": (
        shape(
            rows={
                "type": "array",
                "items": shape(k=string(), v={"enum": [1, 12]}),
                "minItems": 1,
                "maxItems": 2,
            }
        ),
        {"rows": [{"v": 12, "k": "a<think>é"}, {"k": "", "v": 1}]},
    ),
    "any_of": (
        shape(a={"anyOf": [string(maxLength=2), {"enum": [[1]]}, {"type": "array"}, {"type": "null"}]}, b={}),
        {"a": [1, 2], "b": {"x": [None]}},
    ),
    "recursive": (
        shape(root={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE}},
        {"root": {"kids": [{"value": 2}], "value": 1}},
    ),
    "all_of": (
        shape(a={"allOf": [{"$ref": "#/definitions/n"}, {"maximum": 5}]})
        | {"definitions": {"n": {"type": "integer", "minimum": 1}}},
        {"a": 5},
    ),
    "map": (
        shape(a=string(), optional={"b": {"const": 1}}) | {"additionalProperties": {"type": "boolean"}},
        {"a": "", "y": True, "b": 1, "z": False},
    ),
    "generated": (
        shape(
            long={"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
            double={"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
            zod={"anyOf": [{"not": {}}, {"type": "boolean"}]},
            titled={
                "anyOf": [{"const": "a", "title": "A"}, {"const": 1}, string(const="b"), string(const="c")]
            },
        ),
        {"long": -(2**60), "double": 0.5, "zod": True, "titled": "c"},
    ),
    "keywords_as_data": (
        shape(
            a={
                "allOf": [
                    shape(**{"$id": {"const": {"$ref": "x"}}}),
                    {"additionalProperties": {"const": {"$ref": "x"}}},
                ]
            }
        ),
        {"a": {"$id": {"$ref": "x"}}},
    ),
    "either": ({"anyOf": [shape(a={"type": "null"}), shape(b={"type": "boolean"})]}, {"b": True}),
    "wide": (shape(optional={f"p{i}": {"type": "null"} for i in range(70)}), {"p3": None, "p69": None}),
    "odd /*+ %json <[1]> \\ 名": (shape(**{"a>b\\ /.*/": string(), "input": {"type": "object"}}), None),
    "quoted": (shape(**{'a"b': {"type": "boolean"}}), None),
}


class Vocabulary:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.eos = tokenizer.token_to_id(EOS)
        self.guide = LLTokenizer(tokenizer.to_str(), eos_token=self.eos)
        ids = {text: tokenizer.token_to_id(text) for text in (MARKER, THINK_OPEN, THINK_CLOSE)}
        self.ids = {text: token for text, token in ids.items() if token is not None}

    def matcher(self, conversation, dialect=V4):
        grammar = answer_grammar(
            conversation, dialect, in_reasoning=conversation.thinking, token_ids=self.ids
        )
        matcher = LLMatcher(self.guide, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def admits(self, conversation, text, dialect=V4):
        """Whether the mask allows every token of `text`, and then the end."""
        matcher = self.matcher(conversation, dialect)
        for token in [*self.tokenizer.encode(text, add_special_tokens=False).ids, self.eos]:
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True

    def walk(self, matcher, seed):
        """A random answer under the mask. Tokens longer than a byte, which end things, come more often."""
        rng, tokens = random.Random(seed), []
        while len(tokens) < 20_000:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert not matcher.is_error(), matcher.get_error()
            long = allowed[allowed >= 256]
            token = int(rng.choice(long if len(long) and rng.random() < 0.4 else allowed))
            if token == self.eos:
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            assert matcher.consume_token(token)
            tokens.append(token)
        raise AssertionError("the walk found no end")


@cache
def real():
    return Vocabulary(deepseek_tokenizer())


@cache
def small(markers=True):
    vocabulary = {char: at for at, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    tokenizer.add_tokens([f"</{MARKER}", f"<{MARKER}", "|DSML|", '",', '"}', '"]', '":', "e9", "/think>"])
    if markers:
        tokenizer.add_tokens([MARKER, THINK_OPEN, THINK_CLOSE])
    return Vocabulary(tokenizer)


def request(schemas, choice=None, *, strict=False, thinking=False, **fields):
    tools = [Tool({"name": name, "parameters": schema, "strict": strict}) for name, schema in schemas.items()]
    return Conversation([Message("user", "Go")], tools, choice or ToolChoice(), thinking=thinking, **fields)


def read(conversation, text):
    parser = Parser(conversation.tools, conversation.tool_choice, in_reasoning=conversation.thinking)
    result = reading(checked([*parser.feed(text), *parser.finish(truncated=False)]))
    assert result["outcome"] == "ok", text
    return result


def validate(value, schema):
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(value)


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


@pytest.mark.parametrize("strict", [False, True])
def test_a_random_model_that_may_call_is_always_read_whole(strict):
    schemas = {name: SCHEMAS[name][0] for name in ("plain", "none", "ranges")}
    conversation = request(schemas, ToolChoice(parallel=False), strict=strict, thinking=True)
    counts = set()
    for seed in range(30):
        calls = read(conversation, small().walk(small().matcher(conversation), seed))["calls"]
        counts.add(len(calls))
        for call in calls if strict else ():
            validate(call["arguments"], schemas[call["name"]])
    assert counts == {0, 1}


@pytest.mark.parametrize("schema", [None, SCHEMAS["nested"][0], SCHEMAS["recursive"][0], {"type": "number"}])
def test_a_random_model_keeps_to_the_response_format(schema):
    for seed in range(8):
        conversation = request({}, thinking=seed % 2 == 1, response_format=ResponseFormat(schema))
        result = read(conversation, small().walk(small().matcher(conversation), seed))
        validate(json.loads(result["content"]), schema or {"type": "object"})


@pytest.mark.parametrize(("dialect", "strict"), [("v32", False), ("v4", True), ("v41", True)])
def test_well_formed_calls_in_real_tokens_are_never_overruled(dialect, strict):
    conversation = request({name: pair[0] for name, pair in SCHEMAS.items()}, strict=strict, thinking=True)
    calls = [(name, arguments) for name, (_, arguments) in SCHEMAS.items() if arguments is not None]
    for json_body in (False, True):
        text = "Is 2 <3? DSML.</think>A | b <\n" + block(calls, DIALECTS[dialect], json_body=json_body)
        assert real().admits(conversation, text, DIALECTS[dialect])


def test_the_well_formed_cases_are_never_overruled():
    kinds = {"plain_text", "reasoning", "single_call", "parallel_calls", "no_params", "typed_values"}
    kinds |= {"json_body", "value_chars", "param_named_arguments", "prose_lookalike", "tool_choice_none"}
    for case in (case for case in CASES if case["kind"] in kinds and case["tools"]):
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case["tools"]}
        conversation = request(
            schemas, ToolChoice(case["tool_choice"]), strict=True, thinking=case["thinking"]
        )
        assert real().admits(conversation, case["output"], DIALECTS[case["dialect"]]), case["id"]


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


TWO = {"a": shape(n={"type": "integer"}), "b": {}}
A, B, WRONG = ("a", {"n": 1}), ("b", {}), ("a", {"n": "x"})
JSON = ResponseFormat()


@pytest.mark.parametrize(
    ("conversation", "good", "bad"),
    [
        (request(TWO), "Hi" + block([WRONG]), block([("c", {})])),
        (request(TWO), "Hi", block([A]).replace(MARKER, "|DSML|")),
        (request(TWO, strict=True), block([A, B]), block([WRONG])),
        (request(TWO, strict=True), block([A]), block([("a", {})])),
        (request(TWO, REQUIRED), block([A]), block([WRONG])),
        (request(TWO, REQUIRED), block([B]), "Hi" + block([B])),
        (request(TWO, REQUIRED), block([B]).lstrip(), "\n" + block([B])),
        (request(TWO, ToolChoice("required", "a")), block([A]), block([B])),
        (request(TWO, ToolChoice("none")), "Hi", block([A])),
        (request(TWO, ToolChoice(parallel=False)), block([A]), block([A, B])),
        (request(TWO, thinking=True), "Hm</think>\nSo", "Hm"),
        (request(TWO, thinking=True), "Hm</think>.", "Hm</think>"),
        (request(TWO, thinking=True), "</think>" + block([A]), "Hm</think>\n\n"),
        (
            Conversation([Message("assistant", calls=[ToolCall("1", "a", "{}")])], thinking=False),
            "Hi",
            block([A]),
        ),
        (request(TWO, thinking=True), "Hm</think>" + block([A]), "Hm" + block([A]) + "</think>"),
        (request(TWO, REQUIRED, thinking=True), "Hm</think>" + block([A]), "Hm</think>"),
        (request(TWO, response_format=JSON), block([A]), "Hi"),
        (request(TWO, response_format=JSON), '{\n  "a": 1\n}', f'{{"a": "{MARKER}"}}'),
    ],
)
@pytest.mark.parametrize("markers", [True, False], ids=["tokens", "text"])
def test_what_is_admitted_and_what_is_not(conversation, good, bad, markers):
    assert small(markers).admits(conversation, good)
    assert not small(markers).admits(conversation, bad)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (string(pattern="(?=a)b"), "look-around"),
        (string(pattern="a/\nstart: ("), "unclosed group"),
        (string(format="colour"), "colour"),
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


@pytest.mark.parametrize(
    ("conversation", "cause"),
    [
        (request({'a"b': {}}), "double quote"),
        (request(TWO, ToolChoice("required", "c")), "no such tool"),
        (request({"a": string()}, strict=True), "not an object"),
        (request({}, response_format=ResponseFormat({"not": {}})), "response_format"),
        (request({}, response_format=JSON, continue_last=True), "already begun"),
    ],
)
def test_requests_that_are_refused(conversation, cause):
    with pytest.raises(InvalidRequest, match=cause):
        small().matcher(conversation)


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
        return shape(**{f"p{i}": {"$ref": "#/$defs/e"} for i in range(uses)}) | definitions

    small().matcher(request({"a": schema(20)}, REQUIRED))
    with pytest.raises(InvalidRequest, match="too many times"):
        small().matcher(request({"a": schema(500)}, REQUIRED))


def test_a_grammar_is_built_once_for_a_tool_set_and_never_for_plain_chat():
    def build(schemas):
        return answer_grammar(request(json.loads(json.dumps(schemas))), V4, in_reasoning=True, token_ids={})

    assert build(TWO) is build(TWO)
    assert build({}) is None
