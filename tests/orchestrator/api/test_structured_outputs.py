"""What a request's format fields and `allowed_tools` let the model write, by its grammar."""

import json
import re

import pytest
from llguidance import LLMatcher

from tests.support.api import BODIES, CHAT_TOOLS, FUNCTION, SCHEMA
from tests.support.grammars import real
from tests.support.scripted import call_block

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
NO_THINKING = {"chat_template_kwargs": {"thinking": False}}
SET = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}
SUMS = 'root ::= term (" + " term)*\nterm ::= [0-9]+ | "(" root ")"'


def admits(request, text):
    matcher = LLMatcher(real().guide, request.grammar, log_level=0)
    assert not matcher.is_error()
    return matcher.consume_tokens(real().tokenizer.encode(text).ids) and matcher.is_accepting()


@pytest.mark.parametrize(
    "path",
    [
        CHAT,
        "/v1/completions",
        *(pytest.param(p, marks=pytest.mark.full) for p in ("/v1/messages", RESPONSES)),
    ],
)
@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"structured_outputs": {"json": SCHEMA}}, '{"path": "a"}', '{"path": 1}'),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, '{"path": "a"}', "{}"),
        ({"structured_outputs": {"json_object": True}}, '{"a": 1}', "[]"),
        ({"structured_outputs": {"regex": r"^\d{3}/\d$|no"}}, "123/4", "123/45"),
        ({"structured_outputs": {"choice": ["a.b (c)", "x|y", "港 $1\n^"]}}, "港 $1\n^", "x"),
        ({"structured_outputs": {"grammar": SUMS}}, "(1 + 22) + 3", "(1 + 22"),
        ({"json_schema": json.dumps(SCHEMA)}, '{"path": "a"}', "{}"),
        ({"regex": "(yes|no)"}, "no", "yes."),
        ({"regex": "(?i)yes|no"}, "No", "maybe"),
        ({"ebnf": SUMS}, "1", "a"),
    ],
)
def test_the_answer_is_held_to_the_field(http, backend, path, fields, good, bad):
    assert http.post(path, json=BODIES[path] | NO_THINKING | fields).status_code == 200
    assert admits(backend.requests[0], good)
    assert not admits(backend.requests[0], bad)


def test_a_pattern_binds_only_what_follows_the_reasoning(http, backend):
    http.post(CHAT, json=BODIES[CHAT] | {"regex": "yes|no"})
    assert admits(backend.requests[0], "Hm.</think>no")
    assert not admits(backend.requests[0], "Hm.</think>maybe")


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_only_a_strict_response_format_is_refused_for_a_keyword(http, backend, path):
    def post(**strict):
        response_format = {"type": "json_schema", "json_schema": {"schema": SET, **strict}}
        return http.post(path, json=BODIES[path] | NO_THINKING | {"response_format": response_format})

    assert "uniqueItems" in post(strict=True).json()["error"]["message"]
    assert post().status_code == 200
    assert admits(backend.requests[0], "[2, 1]")
    assert not admits(backend.requests[0], "[3]")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"regex": "("}, "pattern of regex"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "both give a format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "both give a format"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json": SET}}, "structured_outputs.json.*uniqueItems"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"json_schema": "{"}, "`json_schema` is not valid JSON"),
        ({"json_schema": "[" * 5000}, "`json_schema` nests deeper"),
        ({"ebnf": "root ::= missing"}, "grammar of ebnf"),
        ({"ebnf": 'other ::= "a"'}, "grammar of ebnf"),
        ({"ebnf": 'root ::= "a"{3,'}, "grammar of ebnf"),
        ({"ebnf": "root ::= [z-a]"}, "grammar of ebnf"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_format_that_cannot_be_honoured_is_refused_by_name(http, backend, fields, named):
    response = http.post(CHAT, json=BODIES[CHAT] | fields)
    assert response.status_code == 400
    assert re.search(named, response.json()["error"]["message"])
    assert not backend.requests


def allowing(path, mode, name="read"):
    if path == CHAT:
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        tools = [*CHAT_TOOLS, {"type": "function", "function": {"name": "erase"}}]
        return {"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    tools = [{"type": "function", **FUNCTION}, {"type": "function", "name": "erase"}]
    allowed = [{"type": "function", "name": name}, {"type": "web_search"}]
    return {"tools": tools, "tool_choice": {"type": "allowed_tools", "mode": mode, "tools": allowed}}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_and_keep_the_prompt(http, backend, path, mode):
    body = BODIES[path] | NO_THINKING | allowing(path, mode)
    http.post(path, json=body)
    http.post(path, json=body | {"tool_choice": "auto"})
    narrowed, free = backend.requests[0], backend.requests[-1]
    assert narrowed.prompt == free.prompt
    assert admits(narrowed, call_block("read", path="a"))
    assert admits(free, call_block("erase"))
    assert not admits(narrowed, call_block("erase"))
    assert admits(narrowed, "Hello") is (mode == "auto")
    assert "'other'" in http.post(path, json=body | allowing(path, mode, "other")).json()["error"]["message"]
