import pytest
from pydantic import ValidationError

from orchestrator.api.requests.chat import ChatBody
from orchestrator.api.translate import conversation_for
from tests.support.api import BODIES, HI

COMPLETIONS, CHAT, MESSAGES, RESPONSES = BODIES
UNSUPPORTED = "unsupported_value"


def saying(content, role="user", **fields):
    return {"messages": [*HI, {"role": role, "content": content, **fields}]}


@pytest.mark.parametrize(
    ("path", "fields", "param", "problem", "code"),
    [
        (CHAT, {"messages": [None]}, "messages[0]", "must be an object", None),
        (CHAT, saying("a", None), "messages[1].role", "is required", None),
        (CHAT, saying("a", []), "messages[1].role", "must be a string", None),
        (CHAT, saying("a", "robot"), "messages[1].role", "Use system or developer or", UNSUPPORTED),
        (CHAT, saying(1), "messages[1].content", "must be a string or an array", None),
        (CHAT, saying(["a", {"text": None}]), "messages[1].content[1].text", "is required", None),
        (CHAT, saying([{"type": "file"}]), "messages[1].content[0].type", "Send text only", UNSUPPORTED),
        (
            CHAT,
            saying("", "assistant", tool_calls=[{}]),
            "messages[1].tool_calls[0].function.name",
            "req",
            None,
        ),
        (CHAT, {"tool_choice": "any"}, "tool_choice", "Use auto or none or required.", UNSUPPORTED),
        (CHAT, {"n": True}, "n", "must be an integer", None),
        (CHAT, {"n": "1"}, "n", "must be an integer", None),
        (CHAT, {"top_p": True}, "top_p", "must be a number from 0 to 1", None),
        (CHAT, {"stream": 1}, "stream", "must be true or false", None),
        (CHAT, {"stop": ["a", 1]}, "stop", "at most 32 strings", None),
        (COMPLETIONS, {"suffix": "a"}, "suffix", "Leave it out", "unsupported_parameter"),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": "n", "tools": [{}]}]},
            "tools[0].tools[0].type",
            "req",
            None,
        ),
        ("/tokenize", {"prompt": 1}, "prompt", "must be a string", None),
    ],
)
def test_an_error_gives_the_path_to_its_field(http, path, fields, param, problem, code):
    error = http.post(path, json=BODIES.get(path, {}) | fields).json()["error"]
    assert (error["param"], error["code"]) == (param, code)
    assert error["message"].startswith(f"`{param}` ")
    assert problem in error["message"]


def test_an_unknown_model_is_reported_before_a_bad_field(http):
    assert http.post(CHAT, json={"model": "other", "messages": 1}).status_code == 404


def test_the_limit_that_is_not_read_may_hold_a_placeholder(http, backend):
    http.post(CHAT, json=BODIES[CHAT] | {"max_completion_tokens": 2, "max_tokens": -1})
    http.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"max_completion_tokens": 0, "max_tokens": 3})
    assert [request.max_tokens for request in backend.requests] == [2, 3]


def test_a_tool_keeps_its_keys_in_their_order():
    function = {"sent": 1, "parameters": {"b": None, "a": 1}, "strict": None, "name": "f"}
    [tool] = conversation_for(CHAT, {"messages": HI, "tools": [{"function": function}]}).tools
    assert str(tool.function) == str({"sent": 1, "parameters": {"b": None, "a": 1}, "name": "f"})


def test_validation_stops_at_an_arrays_first_bad_item():
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({"messages": [{"role": "user", "content": [1] * 1000}] * 1000})
    assert caught.value.error_count() == 1
