import anthropic
import pytest
from anthropic.types import Message

from orchestrator.api.translate import conversation_for
from orchestrator.chat.conversation import ResponseFormat, ToolChoice
from tests.support.api import BROKEN_CALL, CALL, CHAT_TOOLS, HI, SCHEMA, STRAY_MARKUP, events
from tests.support.scripted import MODEL, Pause

TOOLS = [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA, "cache_control": {}}]
REQUEST = {"model": MODEL, "messages": HI, "tools": TOOLS, "max_tokens": 200}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, anthropic_sdk, backend):
    def ask(script, **arguments):
        backend.say(script)
        if request.param == "whole":
            return Message.model_validate(anthropic_sdk.messages.create(**REQUEST | arguments).to_dict())
        with anthropic_sdk.messages.stream(**REQUEST | arguments) as stream:
            return stream.get_final_message()

    return ask


def test_thinking_text_and_a_call(ask, backend):
    backend.cached_tokens = 16
    reply = ask(CALL)
    thinking, text, call = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Look first.", "One moment.", "tool_use")
    assert (call.name, call.input) == ("read", {"path": "café 🎲.txt"})
    assert thinking.signature
    assert reply.usage.input_tokens == len(backend.requests[0].prompt) - 16
    assert (reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (
        16,
        len(backend.encode(CALL)) + 1,
    )


def test_a_reply_sent_back_extends_the_prompt_exactly(ask, backend):
    reply = ask(CALL)
    result = {"type": "tool_result", "tool_use_id": reply.content[2].id, "content": "text"}
    history = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert ask("</think>Done.", messages=history).stop_reason == "end_turn"
    first, second = backend.prompts
    assert second.startswith(first + CALL)
    assert "<tool_result>text</tool_result>" in second


def test_the_prompt_and_its_count_are_those_of_chat_completions(anthropic_sdk, http):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    expected = http.post("/tokenize", json={"messages": messages, "tools": CHAT_TOOLS}).json()["count"]
    count = anthropic_sdk.messages.count_tokens(model=MODEL, system="Be brief.", messages=HI, tools=TOOLS)
    assert count.input_tokens == expected


@pytest.mark.parametrize("script", [BROKEN_CALL, ["Hm", Pause(0.01), BROKEN_CALL], STRAY_MARKUP])
def test_every_malformed_answer_is_an_error(ask, script):
    with pytest.raises(anthropic.APIStatusError, match="malformed") as caught:
        ask(script)
    assert caught.value.body["error"]["type"] == "api_error"


def test_a_call_cut_by_the_limit_is_never_closed(http, backend):
    backend.say(CALL, CALL)
    body = REQUEST | {"max_tokens": len(backend.encode(CALL.partition("🎲")[0]))}
    whole = http.post("/v1/messages", json=body).json()
    assert (whole["stop_reason"], [b["type"] for b in whole["content"]]) == (
        "max_tokens",
        ["thinking", "text"],
    )
    stream = events(http.post("/v1/messages", json=body | {"stream": True}))
    assert [event["index"] for event in stream if event["type"] == "content_block_stop"] == [0, 1]
    assert stream[-2]["delta"]["stop_reason"] == "max_tokens"


def test_a_stop_sequence_is_named(ask):
    reply = ask("one two three", stop_sequences=["two"], thinking={"type": "disabled"})
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one ", "stop_sequence", "two")


def test_a_last_assistant_message_is_continued(ask, backend):
    reply = ask(" two", messages=[*HI, {"role": "assistant", "content": "one"}])
    assert backend.prompts[0].endswith("one")
    assert reply.content[0].text == " two"


def test_constraints_are_translated():
    output = {"effort": "max", "format": {"type": "json_schema", "schema": SCHEMA}}
    choice = {"type": "tool", "name": "read", "disable_parallel_tool_use": True}
    conversation = conversation_for(
        "/v1/messages", REQUEST | {"tool_choice": choice, "output_config": output}
    )
    assert conversation.tool_choice == ToolChoice("required", "read", False)
    assert (conversation.effort, conversation.response_format) == ("max", ResponseFormat(SCHEMA))
    assert (
        conversation_for("/v1/messages", REQUEST | {"tool_choice": {"type": "any"}}).tool_choice.mode
        == "required"
    )
