import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from orchestrator.api.translate import conversation_for
from orchestrator.chat.conversation import Message, ResponseFormat, ToolCall, ToolChoice
from tests.support.api import BROKEN_CALL, CALL, CHAT_TOOLS, HI, STRAY_MARKUP, events
from tests.support.scripted import MODEL, Pause, call_block

PATH = "/v1/chat/completions"


@pytest.fixture(params=["whole", "streamed"])
def ask(request, openai_sdk, backend):
    """The first choice, as the SDK puts it together."""

    def ask(script, **arguments):
        backend.say(script)
        arguments = {"model": MODEL, "messages": HI, **arguments}
        if request.param == "whole":
            return ChatCompletion.model_validate(
                openai_sdk.chat.completions.create(**arguments).to_dict()
            ).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in openai_sdk.chat.completions.create(**arguments, stream=True):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        return state.current_completion_snapshot.choices[0]

    return ask


def test_reasoning_content_and_a_call(ask, backend):
    choice = ask(CALL, tools=CHAT_TOOLS)
    message, [call] = choice.message, choice.message.tool_calls
    assert (message.role, message.reasoning_content, message.content) == (
        "assistant",
        "Look first.",
        "One moment.",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("read", {"path": "café 🎲.txt"})
    assert choice.finish_reason == "tool_calls"
    assert backend.requests[0].grammar


def test_parallel_calls_have_their_own_ids(ask):
    first, second = call_block("read", path="a"), call_block("read", path="b")
    block = first.removesuffix("</｜DSML｜tool_calls>") + second.partition("calls>\n")[2]
    calls = ask("</think>" + block, tools=CHAT_TOOLS).message.tool_calls
    assert [json.loads(call.function.arguments)["path"] for call in calls] == ["a", "b"]
    assert calls[0].id != calls[1].id


@pytest.mark.parametrize("script", [BROKEN_CALL, BROKEN_CALL.partition("<｜DSML｜parameter")[0]])
def test_a_broken_call_ends_with_arguments_that_do_not_parse(ask, script):
    choice = ask(script, tools=CHAT_TOOLS)
    arguments = choice.message.tool_calls[0].function.arguments
    assert choice.finish_reason == "tool_calls"
    assert arguments.startswith("{")
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize("script", [STRAY_MARKUP, ["Hm", Pause(0.01), STRAY_MARKUP]])
def test_other_malformed_turns_are_server_errors(ask, script):
    with pytest.raises(openai.APIError, match="malformed") as caught:
        ask(script, tools=CHAT_TOOLS)
    assert caught.value.type == "server_error"


def test_a_call_cut_by_the_limit_ends_as_length(ask, backend):
    choice = ask(CALL, tools=CHAT_TOOLS, max_tokens=len(backend.encode(CALL.partition("🎲")[0])))
    assert choice.finish_reason == "length"
    assert not choice.message.tool_calls[0].function.arguments.endswith("}")


def test_stop_strings_apply_to_content_alone(ask):
    choice = ask("No END here.</think>Yes END there.", stop="END")
    assert (choice.message.reasoning_content, choice.message.content) == ("No END here.", "Yes ")
    choice = ask("</think>E" + call_block("read", path="END"), stop="END", tools=CHAT_TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("E", "tool_calls")


def test_logprobs_cover_each_token_with_its_bytes(ask):
    scores = ask("Hm</think>𓀀", logprobs=True, top_logprobs=2).logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores[:-1]).decode() == "Hm</think>𓀀"
    assert [score.logprob for score in scores] == [-(i + 1) / 4 for i in range(len(scores))]
    assert {len(score.top_logprobs) for score in scores} == {2}


def test_interleaved_choices_do_not_mix(openai_sdk, backend):
    backend.say(*([f"</think>{word}", Pause(0.01), f" {word}"] for word in ("one", "two", "three")))
    with openai_sdk.chat.completions.stream(model=MODEL, messages=HI, n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.content for choice in choices] == ["one one", "two two", "three three"]


def test_usage_has_deepseeks_fields_and_can_run_along(http, backend):
    backend.cached_tokens = 3
    backend.say("one two</think>three")
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(http.post(PATH, json={"messages": HI, "stream": True, "stream_options": options}))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks[1:6]] == [1, 2, 3, 4, 5]
    usage = chunks[-1]["usage"]
    assert (usage["prompt_cache_hit_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]) == (
        3,
        2,
    )
    assert usage["prompt_cache_miss_tokens"] == len(backend.requests[0].prompt) - 3


def test_tool_json_reaches_the_prompt_as_python_writes_it(http, backend):
    function = (
        '{"parameters": {"type": "object", "z": 1.0, "a": 123456789012345678901234567890}, "name": "é"}'
    )
    http.post(PATH, content=f'{{"messages": {json.dumps(HI)}, "tools": [{{"function": {function}}}]}}')
    assert function in backend.prompts[0]


def read(**body):
    return conversation_for(PATH, {"messages": HI, **body})


@pytest.mark.parametrize(
    ("body", "thinking", "effort"),
    [
        ({}, True, None),
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning_effort": "medium"}, True, "high"),
        ({"reasoning": {"effort": "xhigh"}}, True, "high"),
        ({"reasoning_effort": "ultra"}, True, "max"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, None),
        ({"chat_template_kwargs": {"thinking": True, "reasoning_effort": "low"}}, True, "low"),
    ],
)
def test_the_spellings_of_thinking(body, thinking, effort):
    assert (read(**body).thinking, read(**body).effort) == (thinking, effort)


def test_the_spellings_of_history():
    call = {"id": "1", "function": {"name": "read", "arguments": {"path": "é"}}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "",
            "reasoning": "why",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "ok"}]},
        {"role": "assistant", "content": "1.", "prefix": True},
    ]
    assert read(messages=messages).messages == [
        Message("system", "a\n\nb"),
        Message("assistant", "", "why", [ToolCall("1", "read", '{"path": "é"}')]),
        Message("tool", "ok", call_id="1"),
        Message("assistant", "1.", None, []),
    ]
    assert read(messages=messages).continue_last
    assert not read(messages=messages[:2]).continue_last


@pytest.mark.parametrize(
    "fields",
    [
        {
            "content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "so"}],
            "reasoning": "",
        },
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "why"}]}, "so"]},
        {
            "content": [{"type": "redacted_thinking", "data": "x"}, "so"],
            "reasoning_content": " ",
            "reasoning": "why",
        },
        {"reasoning_details": [{"type": "reasoning.text", "text": text} for text in ("w", "hy")]},
        {"thinking_blocks": [{"type": "redacted_thinking"}, {"type": "thinking", "thinking": "why"}]},
    ],
)
def test_reasoning_arrives_however_a_gateway_spells_it(fields):
    [turn] = read(messages=[{"role": "assistant", "content": "so", **fields}]).messages
    assert (turn.reasoning, turn.content) == ("why", "so")


def test_an_empty_string_leaves_a_choice_unmade():
    assert read(tool_choice="", reasoning_effort="", response_format={"type": ""}) == read()


def test_constraints_are_translated():
    named = {"type": "function", "function": {"name": "read"}}
    conversation = read(tools=CHAT_TOOLS, tool_choice=named, parallel_tool_calls=False, drop_thinking=False)
    assert (conversation.tool_choice, conversation.drop_thinking) == (
        ToolChoice("required", "read", False),
        False,
    )
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array"}, "strict": True}}
    assert read(response_format=form).response_format == ResponseFormat({"type": "array"})
    assert read(response_format={"type": "json_object"}).response_format == ResponseFormat()
