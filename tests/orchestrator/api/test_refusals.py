import copy
import json
import re

import pytest

from orchestrator.api.errors import ApiError
from orchestrator.api.registry import APIS
from orchestrator.api.requests.validation import validate
from orchestrator.config.errors import InvalidRequest
from orchestrator.routing.backend import Overloaded, Unavailable
from tests.support.api import BODIES, CHAT_TOOLS, HI, SCHEMA
from tests.support.scripted import Fail
from workers.api.request import Finish

COMPLETIONS, CHAT, MESSAGES, RESPONSES = BODIES
each_api = pytest.mark.parametrize("path", BODIES)


def refusal(response, status):
    """The error, once it is seen to have its API's shape."""
    assert response.status_code == status, response.text
    body = response.json()
    if "/messages" in response.url.path:
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert (set(body), set(body["error"])) == ({"error"}, {"message", "type", "param", "code"})
    return body["error"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 129280]}, "prompt"),
        (COMPLETIONS, {"prompt": [[-1]]}, "prompt"),
        (COMPLETIONS, {"prompt": [True]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "128 choices"),
        (CHAT, {"echo": True}, "echo"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 1.5}, "max_tokens"),
        (COMPLETIONS, {"temperature": 10**400}, "temperature"),
        (COMPLETIONS, {"temperature": "1"}, "temperature"),
        (COMPLETIONS, {"priority": 2**31}, "priority"),
        (COMPLETIONS, {"logit_bias": {"129280": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"1": 101}}, "logit_bias.1"),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias"),
        (COMPLETIONS, {"stop": ["a"] * 33}, "stop"),
        (COMPLETIONS, {"stop": "a" * 257}, "stop"),
        (COMPLETIONS, {"stream": "yes"}, "stream"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"messages": user({"type": "image_url", "image_url": {}})}, "image_url"),
        (CHAT, {"messages": [{**HI[0], "prefix": True}]}, "prefix"),
        (CHAT, {"n": 129}, "`n`"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"messages": [{"role": "system", "tools": CHAT_TOOLS}]}, "messages[0].tools"),
        (CHAT, {"reasoning": False, "reasoning_effort": "low"}, "`reasoning`"),
        (CHAT, {"reasoning": {"reasoning_effort": "none"}}, "reasoning.reasoning_effort"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "other"}}}, "other"),
        (CHAT, {"tools": [*CHAT_TOOLS, {"function": {"name": "read"}}]}, "two different"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        (MESSAGES, {"messages": user({"type": "image", "source": {}})}, "image"),
        (MESSAGES, {"messages": user({"type": "document"})}, "document"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": user({"type": "input_image"})}, "input_image"),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "summary"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n" * 257}]}, "tools[0].name"),
        (RESPONSES, {"background": True}, "background"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_named_before_any_stream(http, backend, path, fields, named):
    error = refusal(http.post(path, json={**BODIES[path], "stream": True, **fields}), 400)
    assert named in error["message"]
    assert error["type"] == "invalid_request_error"
    assert not backend.requests


EXTENSIONS = {
    "guided_regex": (None, "a+"),
    "structural_tag": (None, "{}"),
    "lora_path": (None, "adapter"),
    "stop_regex": (None, "a+"),
    "custom_logit_processor": (None, "a"),
    "custom_params": ({}, {"thinking_budget": 9}),
    "session_params": (None, {"id": "a"}),
    "input_ids": (None, [1]),
    "task": (None, "title"),
    "watermark": (None, {"key": 1}),
    "separate_reasoning": (True, False),
    "include_reasoning": (True, False),
    "watermarking": (False, True),
    "logits_processors": ([], ["a"]),
    "vllm_xargs": ({}, {"a": 1}),
    "repetition_detection": (None, {"min_count": 2}),
    "previous_input_messages": (None, HI),
    "logprob_token_ids": (None, [1]),
    "return_tokens_as_token_ids": (False, True),
}
"""For fields of vLLM and SGLang, a value that asks for nothing, and one that changes the answer."""


@each_api
def test_another_servers_field_is_refused_unless_it_asks_for_nothing(http, path):
    neutral = BODIES[path] | {name: values[0] for name, values in EXTENSIONS.items()}
    assert http.post(path, json=neutral).status_code == 200
    for name, (_, value) in EXTENSIONS.items():
        assert f"`{name}`" in refusal(http.post(path, json=neutral | {name: value}), 400)["message"]


@pytest.mark.parametrize(
    "overridden",
    [
        {"reasoning": True},
        {"reasoning": "high"},
        {"reasoning": {"effort": "default", "enabled": "yes"}},
        {"enable_thinking": "true"},
        {"chat_template_kwargs": {"thinking": 1, "reasoning_effort": 50}},
    ],
)
def test_an_overridden_spelling_of_reasoning_is_not_read(http, backend, overridden):
    clean = BODIES[CHAT] | {"reasoning_effort": "max", "thinking": {"type": "enabled"}}
    assert [http.post(CHAT, json=body).status_code for body in (clean, clean | overridden)] == [200, 200]
    assert backend.prompts[0] == backend.prompts[1]


@pytest.mark.parametrize(
    ("path", "fields", "overridden"),
    [
        (CHAT, {"reasoning_effort": "max"}, {"reasoning": True}),
        (MESSAGES, {"output_config": {"effort": "none"}}, {"thinking": {"type": "off"}}),
        (MESSAGES, {"output_config": {"format": {"type": "text"}}}, {"output_format": "json"}),
    ],
)
def test_an_overridden_field_is_not_read(http, backend, path, fields, overridden):
    clean = BODIES[path] | fields
    assert [http.post(path, json=body).status_code for body in (clean, clean | overridden)] == [200, 200]
    assert backend.prompts[0] == backend.prompts[1]


@pytest.mark.parametrize(
    "arguments", [{"thinking": False}, {"enable_thinking": False}, {"reasoning_effort": "max"}]
)
def test_template_arguments_give_one_prompt_in_every_chat_api(http, backend, arguments):
    http.post(CHAT, json=BODIES[CHAT])
    for path in (CHAT, MESSAGES, RESPONSES):
        http.post(path, json=BODIES[path] | {"chat_template_kwargs": arguments})
    plain, chat, messages, responses = backend.prompts
    assert plain != chat == messages == responses


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": 1e999}', "not valid JSON"),
        (b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "a", "x": %b}' % (b"[" * 64 + b"]" * 64), "64 levels"),
        (b"[" * 100_000, "64 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_cannot_be_read(http, content, cause):
    assert cause in refusal(http.post(COMPLETIONS, content=content), 400)["message"]


@each_api
def test_an_odd_but_legal_body_is_read_like_a_clean_one(http, backend, path):
    clean = json.dumps(BODIES[path] | {"seed": 1}).replace("Hi", "Hi \\ufffd \\ud83c\\udfb2")
    nulls = ["stop", "n", "tools", "tool_choice", "stream", "temperature", "logit_bias", "echo", "thinking"]
    odd = json.loads(clean) | dict.fromkeys(nulls) | {"unknown": json.loads("[" * 63 + "]" * 63), "seed": 1.0}
    odd = "\ufeff" + json.dumps(odd, indent=1).replace("\\ufffd", "\\ud800").replace("\n", "\r\n")
    assert [http.post(path, content=body).status_code for body in (clean, odd)] == [200, 200]
    first, second = backend.requests
    assert (first.prompt, first.sampling) == (second.prompt, second.sampling)


@each_api
def test_a_large_body_gets_413_whether_or_not_it_is_announced(http, path):
    refusal(http.post(path, content=b" " * (4 << 20) + b"{}"), 413)
    refusal(http.post(path, content=iter([b" " * (1 << 20)] * 5)), 413)


@each_api
def test_the_context_bounds_the_prompt_and_clamps_the_answer(http, backend, path):
    body = BODIES[path] | {"max_tokens": 10**30, "max_output_tokens": 10**30}
    http.post(path, json=body)
    backend.length = len(backend.requests[0].prompt) + 1
    assert http.post(path, json=body).status_code == 200
    assert backend.requests[1].max_tokens == 1
    backend.length -= 1
    error = refusal(http.post(path, json=body | {"stream": True}), 400)
    assert "prompt is too long" in error["message"]
    assert path == MESSAGES or error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", [COMPLETIONS, "/tokenize"])
def test_text_far_past_the_context_is_refused_before_all_of_it_is_tokenized(http, path):
    error = refusal(http.post(path, json={"prompt": "1 " * 2_000_000}), 400)
    assert error["code"] == "context_length_exceeded"
    assert "too long: over" in error["message"]


def test_no_refusal_holds_a_status_that_opencode_retries(http, backend):
    retried = re.compile("429|500|502|503|504|524")
    backend.length = 5000
    assert not retried.search(http.post(COMPLETIONS, json={"prompt": [1] * 65024}).text)
    assert not retried.search(http.post(CHAT, json={"messages": [*HI * 503, {}]}).text)
    assert not any(retried.search(ApiError(400, str(number)).message) for number in range(60_000))


@each_api
def test_a_busy_or_absent_pool_says_when_to_retry(http, backend, path):
    for backend.refusal, status in [(Overloaded(), 429), (Unavailable(), 503)]:
        response = http.post(path, json=BODIES[path] | {"stream": True})
        assert refusal(response, status)["message"]
        assert response.headers["retry-after"] == "1"


@each_api
@pytest.mark.parametrize(("finish", "status"), [(Finish.INVALID, 400), (Finish.ERROR, 500)])
def test_a_failure_before_the_first_token_has_its_own_status(http, backend, path, finish, status):
    backend.say([Fail(finish, "the worker's reason")])
    response = http.post(path, json=BODIES[path] | {"stream": True})
    assert refusal(response, status)["message"] == "the worker's reason"


def test_a_bug_is_logged_under_the_request_id_and_not_shown(http, backend, caplog):
    backend.refusal = KeyError("secret")
    response = http.post(CHAT, json=BODIES[CHAT])
    assert "secret" not in refusal(response, 500)["message"]
    assert response.headers["x-request-id"] in caplog.text
    assert "secret" in caplog.text


@each_api
def test_wrong_routes_models_and_encodings(http, path):
    assert "POST" in refusal(http.get(path), 405)["message"]
    refusal(http.post(f"{path}/nowhere"), 404)
    assert "deepseek-v4-flash" in refusal(http.post(path, json=BODIES[path] | {"model": "x"}), 404)["message"]
    refusal(http.post(path, json=BODIES[path], headers={"content-encoding": "gzip"}), 415)


CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
FLAT_TOOL = {"type": "function", "name": "read", "description": "d", "parameters": {}, "strict": True}
FULL_BODIES = {
    "completions": {
        "prompt": [[1], "a"],
        "stop": ["a"],
        "logit_bias": {"1": 1},
        "stop_token_ids": [1],
        "n": 1,
    },
    "chat": {
        "messages": [*user({"type": "text", "text": "a"}), {"role": "assistant", "tool_calls": [CALL]}],
        "tools": CHAT_TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "thinking": {"type": "enabled"},
        "reasoning_effort": "low",
    },
    "messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
            *user({"type": "tool_result", "tool_use_id": "1", "content": "a"}),
            *user(
                {"type": "document", "title": "a", "source": {"type": "content", "content": [{"text": "a"}]}}
            ),
        ],
        "tools": [{"name": "read", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "read"},
    },
    "responses": {
        "input": [
            {"type": "reasoning", "content": [{"text": "a"}]},
            {"type": "function_call", "name": "read", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "output": "a"},
            {"type": "custom_tool_call", "name": "run", "input": "a"},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "run", "format": {}}]},
            *user({"type": "input_file", "file_data": "data:text/plain;base64,YQ=="}),
        ],
        "tools": [{"type": "namespace", "name": "n", "description": "d", "tools": [FLAT_TOOL]}],
        "tool_choice": {"type": "function", "name": "read", "namespace": "n"},
        "include": ["a"],
    },
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("name", FULL_BODIES)
def test_any_value_in_any_place_is_read_or_refused(name):
    [model] = [api.body for api in APIS if api.name == name]
    body = copy.deepcopy(FULL_BODIES[name])
    validate(model, body).to_params(100)
    refused = 0
    for holder, key in list(places(body)):
        original = holder[key]
        for holder[key] in (None, True, -1, 1.5, 10**30, "", "²", [], [None], [[]], {}, {"type": []}):
            try:
                validate(model, body).to_params(100)
            except InvalidRequest:
                refused += 1
        holder[key] = original
    assert refused > 50
