import json

import pytest

from orchestrator.chat.conversation import Conversation, Message, ResponseFormat, ToolCall, ToolChoice
from orchestrator.chat.tool_formats.answer_grammar import answer_spec
from orchestrator.chat.tool_formats.dsml.dialects import MARKER
from orchestrator.chat.tool_formats.registry import DEFAULT_TOOL_FORMAT
from orchestrator.config.errors import InvalidRequest
from tests.support.dsml import block
from tests.support.grammars import (
    REQUIRED,
    SCHEMAS,
    read,
    request,
    shape,
    small,
    string,
    validate,
)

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


def test_a_tool_set_has_one_spec_and_plain_chat_has_none():
    def spec(schemas):
        conversation = request(json.loads(json.dumps(schemas)))
        return answer_spec(conversation, DEFAULT_TOOL_FORMAT, in_reasoning=True, marker_ids={})

    assert len({spec(TWO), spec(TWO), spec({"a": {}})}) == 2
    assert spec({}) is None
