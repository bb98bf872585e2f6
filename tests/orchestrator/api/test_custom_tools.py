"""Tools that the model sees as functions, and whose calls go out in another form."""

import json
import random

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from orchestrator.api.replies.custom_input import CustomInput, custom_input
from tests.support.api import BODIES, CHAT_TOOLS, HI, events
from tests.support.scripted import Pause, broken_call, call_block

_, CHAT, _, RESPONSES = BODIES
PATCH = '*** Begin Patch\n+Left "Oban" at \\six 🎲\n*** End Patch'
SCRIPT = "Edit.</think>" + call_block("patch", input=PATCH)
GRAMMAR = {"syntax": "lark", "definition": "start: LINE+"}
ABOUT = {"name": "patch", "description": "Edits files."}
FLAT = {"type": "custom", **ABOUT, "format": {"type": "grammar", **GRAMMAR}}
NESTED = {"type": "custom", "custom": {**ABOUT, "format": {"type": "grammar", "grammar": GRAMMAR}}}
REQUESTS = {CHAT: {"messages": HI, "tools": [NESTED]}, RESPONSES: {"input": HI, "tools": [FLAT]}}


def test_in_responses_a_call_goes_out_as_bare_text_and_comes_back(http, backend):
    backend.say(SCRIPT, SCRIPT)
    request = REQUESTS[RESPONSES] | {"tool_choice": {"type": "custom", "name": "patch"}}
    output = http.post(RESPONSES, json=request).json()["output"]
    stream = events(http.post(RESPONSES, json=request | {"stream": True}))
    adapter = TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(event).sequence_number for event in stream] == list(range(len(stream)))
    for call in (output[-1], Response.model_validate(stream[-1]["response"]).output[-1].to_dict()):
        assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", PATCH)
    deltas = [event["delta"] for event in stream if event["type"] == "response.custom_tool_call_input.delta"]
    assert ("".join(deltas), len(deltas) > 5) == (PATCH, True)

    result = {"type": "custom_tool_call_output", "call_id": output[-1]["call_id"], "output": "Done"}
    http.post(RESPONSES, json=REQUESTS[RESPONSES] | {"input": [*HI, *output, result]})
    first, _, last = backend.prompts
    assert "Edits files." in first
    assert "lark grammar:\\nstart: LINE+" in first
    assert last.startswith(first + SCRIPT)
    assert "<tool_result>Done</tool_result>" in last


def test_in_chat_a_call_goes_out_as_bare_text_and_comes_back(http, backend):
    backend.say(SCRIPT, SCRIPT + call_block("read", path="a"))
    forced = {"tool_choice": {"type": "custom", "custom": {"name": "patch"}}}
    reply = ChatCompletion.model_validate(http.post(CHAT, json=REQUESTS[CHAT] | forced).json())
    message = reply.choices[0].message.to_dict()
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": PATCH}
    stream = events(http.post(CHAT, json={"messages": HI, "tools": [NESTED, *CHAT_TOOLS], "stream": True}))
    custom, function, *_ = (c for chunk in stream for c in chunk["choices"][0]["delta"].get("tool_calls", ()))
    assert (custom["index"], custom["custom"]) == (0, {"name": "patch", "input": PATCH})
    assert (function["index"], function["function"]["name"]) == (1, "read")

    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Done"}
    http.post(CHAT, json=REQUESTS[CHAT] | {"messages": [*HI, message, result]})
    http.post(RESPONSES, json=REQUESTS[RESPONSES])
    first, _, second, through_responses = backend.prompts
    assert second.startswith(first + SCRIPT)
    assert first == through_responses


def test_a_search_for_tools_that_the_client_runs_goes_out_and_comes_back(http, backend):
    script = "Find.</think>" + call_block("tool_search", query="edit")
    backend.say(script)
    request = {"input": HI, "tools": [{"type": "tool_search", "execution": "client"}]}
    stream = events(http.post(RESPONSES, json=request | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    output = stream[-1]["response"]["output"]
    assert (output[-1]["type"], output[-1]["arguments"]) == ("tool_search_call", {"query": "edit"})
    found = {"type": "tool_search_output", "call_id": output[-1]["call_id"], "tools": [FLAT]}
    http.post(RESPONSES, json=request | {"input": [*HI, *output, found]})
    for text in ("Edits files.", script, "<tool_result>patch</tool_result>"):
        assert text in backend.prompts[1]


def test_one_in_a_namespace_keeps_it(http, backend):
    backend.say("</think>" + call_block("files__patch", input="x"))
    tools = [{"type": "namespace", "name": "files", "tools": [FLAT]}]
    [call] = http.post(RESPONSES, json={"input": HI, "tools": tools}).json()["output"]
    assert (call["namespace"], call["name"], call["input"]) == ("files", "patch", "x")


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_not_whole_is_never_handed_over(http, backend, path, stream):
    def finished_calls(response):
        if not stream or path == CHAT:
            return response.text.count('"call_')
        return sum("call_id" in str(event) for event in events(response) if "done" in event["type"])

    backend.say(["Edit.", Pause(0.01), "</think>" + broken_call("patch", input=PATCH)], SCRIPT, SCRIPT)
    request = REQUESTS[path] | {"stream": stream}
    broken = http.post(path, json=request)
    limit = len(backend.encode(SCRIPT.partition("End Patch")[0]))
    cut = http.post(path, json=request | {"max_tokens": limit, "max_output_tokens": limit})
    assert "server_error" in broken.text
    assert ('"length"' if path == CHAT else '"incomplete"') in cut.text
    assert (finished_calls(broken), finished_calls(cut)) == (0, 0)
    assert finished_calls(http.post(path, json=request))


def test_the_text_is_the_same_however_the_arguments_are_split():
    for seed in range(300):
        rng = random.Random(seed)
        text = "".join(rng.choices('a "\\\nué🎲\x01', k=rng.randrange(30)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        size, reader = rng.randint(1, 9), CustomInput()
        streamed = "".join(reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size))
        assert streamed == custom_input(arguments) == text, seed


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', '{"patch": "a"}'),
        ('{"input": 1}', '{"input": 1}'),
        ('{"why": "", "input": "a"}', "a"),
        ('{"input": "a", "why": "b"}', "a"),
        ('{"input": "a\\ud83cb"}', "a\ufffdb"),
    ],
)
def test_of_unusual_arguments_only_a_start_of_the_text_streams(arguments, text):
    reader = CustomInput()
    assert custom_input(arguments) == text
    assert text.startswith("".join(map(reader.feed, arguments)))
