import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from orchestrator.api.translate import conversation_for
from tests.support.api import BROKEN_CALL, CALL, FUNCTION, STRAY_MARKUP, events
from tests.support.scripted import MODEL, Pause, call_block

PATH = "/v1/responses"
TOOL = {"type": "function", **FUNCTION}
REQUEST = {"model": MODEL, "input": "Hi", "tools": [TOOL]}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, openai_sdk, backend):
    def ask(script, **arguments):
        backend.say(script)
        if request.param == "whole":
            return Response.model_validate(openai_sdk.responses.create(**REQUEST | arguments).to_dict())
        with openai_sdk.responses.stream(**REQUEST | arguments) as stream:
            return list(stream)[-1].response

    return ask


def test_reasoning_text_and_a_call(ask, backend):
    backend.cached_tokens = 16
    reply = ask(CALL)
    reasoning, _, call = reply.output
    assert (reply.status, reasoning.content[0].text, reply.output_text) == (
        "completed",
        "Look first.",
        "One moment.",
    )
    assert (call.name, json.loads(call.arguments)) == ("read", {"path": "café 🎲.txt"})
    assert reply.usage.input_tokens == len(backend.requests[0].prompt)
    assert reply.usage.input_tokens_details.cached_tokens == 16


def test_every_event_fits_the_sdks_types_and_deltas_add_up(http, backend):
    backend.say(CALL)
    stream = events(http.post(PATH, json=REQUEST | {"stream": True}))
    adapter = TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(event).sequence_number for event in stream] == list(range(len(stream)))
    items = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert items == stream[-1]["response"]["output"]
    for item in items:
        text = "".join(e["delta"] for e in stream if "delta" in e and e["item_id"] == item["id"])
        assert text == (item.get("arguments") or item["content"][0]["text"])


def test_a_namespaced_call_goes_out_and_comes_back(ask, backend):
    tools = [{"type": "namespace", "name": "files", "description": "On disk.", "tools": [TOOL]}, TOOL]
    script = "Look.</think>Wait." + call_block("files__read", path="a")
    reply = ask(script, tools=tools)
    call = reply.output[2]
    assert (call.namespace, call.name) == ("files", "read")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "text"}
    history = [{"role": "user", "content": "Hi"}, *(item.to_dict() for item in reply.output), result]
    ask("</think>Done.", tools=tools, input=history)
    first, second = backend.prompts
    assert "On disk." in first
    assert second.startswith(first + script)


def test_a_broken_call_completes_with_arguments_that_do_not_parse(ask):
    reply = ask(BROKEN_CALL)
    assert (reply.status, reply.output[-1].status) == ("completed", "incomplete")
    with pytest.raises(json.JSONDecodeError):
        json.loads(reply.output[-1].arguments)


def test_other_malformed_turns_fail(http, backend):
    backend.say(STRAY_MARKUP, ["Hm", Pause(0.01), STRAY_MARKUP])
    assert http.post(PATH, json=REQUEST).status_code == 500
    last = events(http.post(PATH, json=REQUEST | {"stream": True}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")


def test_the_limit_leaves_the_response_incomplete(ask):
    reply = ask("one two three", max_output_tokens=2, reasoning={"effort": "none"})
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.output_text == "one two"


def test_past_arguments_may_be_an_object():
    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": {"path": "é"}}
    assert conversation_for(PATH, {"input": [call]}).messages[0].calls[0].arguments == '{"path": "é"}'


def test_items_are_gathered_into_turns():
    def reasoning(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    def said(text):
        return {"role": "assistant", "content": text}

    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
    items = [reasoning("r1"), said("a"), said("b"), reasoning("r2"), call, call, said("c")]
    messages = conversation_for(PATH, {"instructions": "Be brief.", "input": items}).messages
    assert [(m.role, m.reasoning, m.content, len(m.calls)) for m in messages] == [
        ("system", None, "Be brief.", 0),
        ("assistant", "r1", "a", 0),
        ("assistant", None, "b", 0),
        ("assistant", "r2", "c", 2),
    ]


@pytest.mark.parametrize("asked", [{"include": ["reasoning.encrypted_content"]}, {"store": False}])
def test_encrypted_content_alone_brings_the_reasoning_back(ask, backend, asked):
    thought, *rest = (item.to_dict() for item in ask("Café? " + CALL, **asked).output)
    packed = thought["encrypted_content"]
    for kept in (
        {"content": thought["content"]},
        {"encrypted_content": packed, "summary": [{"type": "summary_text", "text": "Short."}]},
        {},
        {"encrypted_content": "gAAAAABpb3RoZXI="},
        {"encrypted_content": packed[:-3]},
    ):
        ask("</think>Done.", input=[{"role": "user", "content": "Hi"}, {"type": "reasoning", **kept}, *rest])
    _, from_text, from_packed, without, foreign, damaged = backend.prompts
    assert "Café? Look first." in from_text
    assert from_text == from_packed != without == foreign == damaged


def test_a_summary_that_is_asked_for_is_the_reasoning_and_streams_once(http, backend):
    backend.say(CALL, CALL, CALL)
    request = REQUEST | {"reasoning": {"summary": "auto"}}
    stream = events(http.post(PATH, json=request | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    for reply in (stream[-1]["response"], http.post(PATH, json=request).json()):
        assert reply["output"][0]["summary"] == [{"type": "summary_text", "text": "Look first."}]
    deltas = [event for event in stream if "delta" in event and event["output_index"] == 0]
    assert {event["type"] for event in deltas} == {"response.reasoning_summary_text.delta"}
    assert "".join(event["delta"] for event in deltas) == "Look first."
    assert http.post(PATH, json=REQUEST).json()["output"][0]["summary"] == []
