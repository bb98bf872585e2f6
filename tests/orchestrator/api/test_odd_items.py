"""What agents leave in a history, or offer as a tool, and a text model cannot be given as it is."""

import base64

import deepseek_recipe as recipe
import pytest

from orchestrator.api.translate import conversation_for
from orchestrator.chat.conversation import Message
from orchestrator.chat.deepseek.encoder import encode
from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.config.errors import InvalidRequest
from tests.support.api import BODIES, CHAT_TOOLS, FUNCTION, SCHEMA

_, CHAT, MESSAGES, RESPONSES = BODIES
each_api = pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBOR"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBOR"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,iVBOR"},
}
TOOLS = {
    CHAT: CHAT_TOOLS,
    MESSAGES: [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA}],
    RESPONSES: [{"type": "function", **FUNCTION}],
}
SEARCH = {
    CHAT: {"type": "web_search"},
    MESSAGES: {"type": "web_search_20250305", "name": "web_search"},
    RESPONSES: {"type": "web_search"},
}
BILLING = "x-anthropic-billing-header: cc_version=3.0.1.c41; cc_entrypoint=cli; cch=c41d8;"


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(*parts):
    return {"role": "assistant", "content": list(parts)}


def system(content):
    return {"role": "system", "content": content}


def text(words):
    return {"type": "text", "text": words}


def read(path, *history, **fields):
    return conversation_for(path, {"input" if path == RESPONSES else "messages": list(history), **fields})


def said(path, *history, **fields):
    return [(message.role, message.content) for message in read(path, *history, **fields).messages]


def call_and_result(path, *parts, **flags):
    if path == CHAT:
        call = {"id": "1", "function": {"name": "read"}}
        result = {"role": "tool", "tool_call_id": "1", "content": list(parts), **flags}
        return {"role": "assistant", "tool_calls": [call]}, result
    if path == MESSAGES:
        result = {"type": "tool_result", "tool_use_id": "1", "content": list(parts), **flags}
        return assistant({"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}}), user(
            result
        )
    call = {"type": "function_call", "call_id": "1", "name": "read"}
    return call, {"type": "function_call_output", "call_id": "1", "output": list(parts)}


def file_part(path, media_type, content):
    data = base64.b64encode(content).decode()
    if path == MESSAGES:
        source = {"type": "base64", "media_type": media_type, "data": data}
        return {"type": "document", "title": "notes", "source": source}
    file = {"filename": "notes", "file_data": f"data:{media_type};base64,{data}"}
    return {"type": "file", "file": file} if path == CHAT else {"type": "input_file", **file}


@each_api
@pytest.mark.parametrize(
    "content",
    [
        [text(BILLING), text("Be brief.")],
        f"{BILLING}\nBe brief.",
        f"{BILLING}Be brief.",
        f"{BILLING[:-1]}\r\n\r\nBe brief.",
        "x-anthropic-billing-header: something new\nBe brief.",
    ],
)
def test_the_billing_line_is_dropped_from_system_text_alone(path, content):
    expected = [("system", "Be brief."), ("user", BILLING)]
    assert said(path, system(content), user(BILLING)) == expected
    if path == MESSAGES:
        assert said(path, user(BILLING), system=content) == expected
    elif path == RESPONSES and isinstance(content, str):
        assert said(path, user(BILLING), instructions=content) == expected


@each_api
def test_what_a_result_holds_besides_text_becomes_a_placeholder(path):
    parts = text("Page 1"), IMAGES[path], file_part(path, "application/pdf", b"%PDF"), {"type": "hologram"}
    assert said(path, user("Open it."), *call_and_result(path, *parts))[-1] == (
        "tool",
        "Page 1\n\n[Unsupported Image]\n\n[Unsupported Document]\n\n[Left out: hologram]",
    )


@each_api
def test_an_image_is_refused_only_in_the_message_that_is_to_be_answered(path):
    look, placeholder = user("Look.", IMAGES[path]), ("user", "Look.\n\n[Unsupported Image]")
    for after in ([], [system("Be brief.")], [assistant("I see")]):
        with pytest.raises(InvalidRequest, match="remove it, or describe it") as refusal:
            read(path, user("Hi"), assistant("Hello."), look, *after)
        assert refusal.value.param.endswith("[2].content[1].type")
    assert said(path, look, assistant("I cannot."), user("Pity."))[0] == placeholder
    assert said(path, look, user("Never mind."))[0][1].startswith(placeholder[1])
    assert said(path, look, *call_and_result(path, "ok"))[0] == placeholder
    # A tool's image, from an agent that can send one only as the user's.
    assert said(path, user("Open it."), *call_and_result(path, "ok"), look)[-1] == placeholder


@each_api
def test_a_text_file_is_read(path):
    attached = file_part(path, "text/markdown", "\ufeffCafé at six.".encode())
    assert said(path, user(attached, "When?")) == [("user", "notes\nCafé at six.\n\nWhen?")]
    with pytest.raises(InvalidRequest, match="Send text only"):
        read(path, user(file_part(path, "text/plain", b"\xff")))


def test_text_is_read_from_the_blocks_that_wrap_it():
    blocks = [
        {"type": "document", "source": {"type": "text", "data": "Seven."}, "title": "Lock", "context": "Old"},
        {"type": "document", "source": {"type": "content", "content": [text("A chart:"), IMAGES[MESSAGES]]}},
        {"type": "search_result", "source": "pilot", "title": "Canal", "content": [text("Four knots.")]},
        {"type": "tool_reference", "tool_name": "tide_table"},
        {"type": "compaction", "content": "So far, so good."},
    ]
    expected = (
        "Lock\nOld\nSeven.\n\nA chart:\n\n[Unsupported Image]\n\nCanal\npilot\nFour knots.\n\n"
        "tide_table\n\nSo far, so good."
    )
    assert said(MESSAGES, user(*blocks)) == [("user", expected)]
    assert said(MESSAGES, *call_and_result(MESSAGES, *blocks))[-1] == ("tool", expected)


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_failed_tool_is_marked(path):
    results = [said(path, *call_and_result(path, "channel 12", is_error=flag))[-1] for flag in (True, False)]
    assert results == [("tool", "[Tool error] channel 12"), ("tool", "channel 12")]


@each_api
def test_a_hosted_tool_is_left_out_and_the_model_is_told(path):
    note = "[Tools that are not available here: web_search]"
    offered = read(path, system("Be brief."), user("Hi"), tools=[*TOOLS[path], SEARCH[path]])
    assert [tool.name for tool in offered.tools] == ["read"]
    assert offered.messages[0] == Message("system", f"Be brief.\n\n{note}")
    alone = {"web_search_options": {}} if path == CHAT else {"tools": [SEARCH[path]]}
    assert said(path, user("Hi"), **alone) == [("system", note), ("user", "Hi")]


@pytest.mark.parametrize(
    ("path", "choice", "with_function"),
    [
        (CHAT, "required", False),
        (CHAT, {"type": "web_search"}, True),
        (MESSAGES, {"type": "any"}, False),
        (MESSAGES, {"type": "tool", "name": "web_search"}, True),
        (RESPONSES, "required", False),
        (RESPONSES, {"type": "web_search"}, True),
    ],
)
def test_a_forced_hosted_tool_is_refused_with_the_cure(path, choice, with_function):
    with pytest.raises(InvalidRequest, match=r"'web_search'.*or use auto"):
        read(path, user("Hi"), tools=[*TOOLS[path] * with_function, SEARCH[path]], tool_choice=choice)


def test_a_hosted_tools_history_leaves_a_mark_and_none_of_its_sealed_pages():
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "ferry"}}
    found = {"type": "web_search_tool_result", "content": [{"encrypted_content": "SEALED"}]}
    assert said(MESSAGES, user("Ferry?"), assistant(use, found, text("No notice.")), user("Book."))[1:] == [
        ("assistant", "[Left out: server_tool_use]\n\n[Left out: web_search_tool_result]\n\nNo notice."),
        ("user", "Book."),
    ]
    items = [
        {"type": "compaction", "encrypted_content": "SEALED"},
        user("Ferry?"),
        {"type": "reasoning", "encrypted_content": "SEALED"},
        {"type": "web_search_call", "id": "w", "action": {"type": "search", "query": "ferry"}},
        assistant("No notice."),
        {"type": "agent_message", "content": [text("Book.")]},
    ]
    assert read(RESPONSES, *items).messages == [
        Message("user", "[Left out: compaction]"),
        Message("user", "Ferry?"),
        Message("assistant", "[Left out: web_search_call]\n\nNo notice.", None, []),
        Message("user", "Book."),
    ]


def test_tools_that_the_history_adds_can_be_called():
    newer = {**TOOLS[RESPONSES][0], "description": "Newer."}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "run"}]},
        user("Hi"),
        {"type": "tool_search_output", "tools": [newer]},
    ]
    tools = read(RESPONSES, *items, tools=TOOLS[RESPONSES]).tools
    assert [(tool.name, tool.function["description"]) for tool in tools] == [("run", ""), ("read", "Newer.")]


def test_a_system_message_of_messages_adds_and_withdraws_tools():
    def change(kind, **tool):
        return system([{"type": f"tool_{kind}", "tool": tool}])

    history = [user("Hi"), change("addition", definition={"name": "run"}), change("removal", name="read")]
    changed = read(MESSAGES, *history, tools=TOOLS[MESSAGES])
    assert ([tool.name for tool in changed.tools], changed.tool_choice.allowed) == (["read", "run"], {"run"})
    assert "[Tool added: run]" in changed.messages[0].content
    assert "[Tool withdrawn: read]" in changed.messages[0].content
    assert (
        read(MESSAGES, *history, change("addition", name="read"), tools=TOOLS[MESSAGES]).tool_choice.allowed
        is None
    )


def test_the_last_effort_in_the_history_replaces_the_requests():
    turns = [system([]) | {"output_config": config} for config in ({"effort": "high"}, {"effort": "max"}, {})]
    messages = read(MESSAGES, user("Hi"), *turns, output_config={"effort": "low"})
    updates = [{"reasoning": {"effort": "max"}}, {"text": {"format": {"type": "json_object"}}}]
    items = [{"type": "configuration_update", **update} for update in updates]
    responses = read(RESPONSES, user("Hi"), *items, reasoning={"effort": "low"})
    for conversation in (messages, responses):
        assert (conversation.effort, conversation.messages) == ("max", [Message("user", "Hi")])
    assert responses.response_format


@pytest.mark.parametrize("item", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
def test_a_reference_is_refused_with_the_cure(item):
    with pytest.raises(InvalidRequest, match=r"input\[1\].*`store: false`"):
        read(RESPONSES, user("Hi"), item, user("And?"))


@pytest.mark.parametrize(
    "fields",
    [{"truncation": "auto"}, {"context_management": [{"type": "compaction", "compact_threshold": 9}]}],
)
def test_leave_to_shorten_the_history_is_not_used(http, backend, fields):
    statuses = [http.post(RESPONSES, json=BODIES[RESPONSES] | more).status_code for more in ({}, fields)]
    assert (statuses, backend.prompts[0]) == ([200, 200], backend.prompts[1])
    backend.length = 3
    error = http.post(RESPONSES, json=BODIES[RESPONSES] | fields).json()["error"]
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "history",
    [
        [user(text("a")), system("s")],
        [user(text("a")), system([text("s"), text("t")]), system("u"), system(""), user(text("b"))],
        [user(text("a")), assistant(text("b")), system("s")],
        [user(text("a")), *call_and_result(MESSAGES, IMAGES[MESSAGES]), system("s")],
    ],
)
def test_a_later_system_message_of_messages_is_a_reminder_as_in_deepseeks_recipe(history):
    body = {"model": "DeepSeek-V4-Pro", "max_tokens": 9, "system": "Be brief.", "messages": history}
    theirs = recipe.MessagesRequest(body).convert(recipe.ConversionOptions()).conversation
    ours = encode(conversation_for(MESSAGES, body), PROFILES["v4-0731"]).text
    assert "<system-reminder>\ns" in ours
    assert ours == recipe.DeepseekV4Encoding().render_conversation(theirs).prompt


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_later_system_message_of_the_other_apis_stays_in_place(path):
    assert said(path, user("a"), system("s"), user("b")) == [("user", "a"), ("system", "s"), ("user", "b")]


def test_a_system_message_for_one_turn_goes_with_the_next_user_message():
    history = [user("a"), system("s") | {"clear_at": "next_user_message"}, assistant("b"), user("c")]
    assert said(MESSAGES, *history[:2]) == [("user", "a\n\n<system-reminder>\ns\n</system-reminder>")]
    assert said(MESSAGES, *history) == [("user", "a"), ("assistant", "b"), ("user", "c")]


@pytest.mark.parametrize("path", BODIES)
def test_a_length_to_cut_the_prompt_to_is_refused_only_if_it_would_cut(http, backend, path):
    longer = {"prompt": "a b c"} if "prompt" in BODIES[path] else {}

    def post(length):
        return http.post(path, json=BODIES[path] | longer | {"truncate_prompt_tokens": length})

    assert post(-1).status_code == 200
    length = len(backend.requests[0].prompt)
    assert post(length).status_code == 200
    assert "leave that field out" in post(length - 1).json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        (MESSAGES, CHAT_TOOLS[0]),
        (MESSAGES, TOOLS[MESSAGES][0] | {"type": "function"}),
        (CHAT, CHAT_TOOLS[0] | {"type": "Function"}),
        (RESPONSES, TOOLS[MESSAGES][0] | {"type": "tool"}),
    ],
)
def test_a_function_with_the_wrong_type_is_not_taken_for_a_hosted_tool(path, tool):
    with pytest.raises(InvalidRequest, match=r"`tools\[0\].type` .* function"):
        conversation_for(path, BODIES[path] | {"tools": [tool]})
