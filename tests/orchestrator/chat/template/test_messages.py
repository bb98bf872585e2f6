"""A conversation is fitted to what its template can write."""

from contextlib import nullcontext, suppress

import pytest

from orchestrator.config.errors import InvalidRequest
from tests.support.templates import CHATML, call, chat_of, prompt_for, result, say, write_template_folder

TURN = "{{ m.role }}: {{ m.content }}|"
ANY = "{% for m in messages %}" + TURN + "{% endfor %}"
REFUSES_MORE = "{{ raise_exception('No.') if 'system' in messages[1:] | map(attribute='role') }}" + ANY
SKIPS_MORE = (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}{% endfor %}"
)
ALTERNATES = (
    "{% for m in messages %}"
    "{{ raise_exception('No.') if m.role != loop.cycle('user', 'assistant') }}" + TURN + "{% endfor %}"
)
CALLS = (
    "{{ tools | map(attribute='function.description') | join if tools }}|{% for m in messages %}"
    "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ m.tool_call_id }}{{ m.content }}|{% endfor %}"
)
TOOLS = [{"function": {"name": "f", "description": "F"}}]
SYSTEMS = [
    say("system", "A"),
    say("developer", "B"),
    say("user", "1"),
    say("assistant", "2"),
    say("system", "C"),
    say("user", "3"),
    say("system", "D"),
]
LATER = "user: <system-reminder>\nC\n</system-reminder>\n\n3\n\n<system-reminder>\nD\n</system-reminder>|"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (ANY, "system: A|system: B|user: 1|assistant: 2|system: C|user: 3|system: D|"),
        (REFUSES_MORE, f"system: A\n\nB|user: 1|assistant: 2|{LATER}"),
        (SKIPS_MORE, f"system: A\n\nB|user: 1|assistant: 2|{LATER}"),
        (ALTERNATES, f"user: A\n\nB\n\n1|assistant: 2|{LATER}"),
    ],
    ids=["takes any", "refuses a second", "skips a second", "takes none"],
)
def test_every_system_message_reaches_the_model(tmp_path, template, expected):
    assert prompt_for(chat_of(write_template_folder(tmp_path, template)), SYSTEMS).text == expected


@pytest.mark.parametrize(
    ("tool_format", "expected"),
    [
        ("hermes", 'F|?|a{}b{"x": 1}|a1|b2|a{}|a3|'),
        (
            "kimi-k2",
            'F|?|functions.f:0{}functions.g:1{"x": 1}|'
            "functions.f:01|functions.g:12|functions.f:2{}|functions.f:23|",
        ),
    ],
)
def test_ids_are_the_callers_but_for_kimi_whose_ids_name_the_tool(tmp_path, tool_format, expected):
    messages = [
        say("user", "?"),
        say("assistant", tool_calls=[call("a", "f", ""), call("b", "g", '{"x":1}')]),
        result("b", "2"),
        result("a", "1"),
        say("assistant", tool_calls=[call("a", "f", "null")]),
        result("a", "3"),
    ]
    chat = chat_of(write_template_folder(tmp_path, CALLS), tool_format=tool_format)
    assert prompt_for(chat, messages, tools=TOOLS).text == expected


def test_tool_choice_none_leaves_the_tools_out(tmp_path):
    chat = chat_of(write_template_folder(tmp_path, CALLS), tool_format="hermes")
    assert prompt_for(chat, [say("user", "?")], tools=TOOLS, tool_choice="none").text == "|?|"


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, {"messages": [result("a", "1")]}])
@pytest.mark.parametrize(
    ("tool_format", "cause"), [("auto", "--tool-format.*hermes"), ("glm", "would not see")]
)
def test_tools_that_the_model_would_miss_are_refused(tmp_path, fields, tool_format, cause):
    chat = chat_of(write_template_folder(tmp_path, CHATML), tool_format=tool_format)
    with pytest.raises(InvalidRequest, match=cause):
        prompt_for(chat, **{"messages": [say("user", "?")], **fields})


def test_a_second_template_for_tools_may_be_a_file(tmp_path):
    write_template_folder(tmp_path, "outdated")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(CALLS)
    (tmp_path / "chat_template.jinja").write_text(ANY, encoding="utf-8-sig")
    chat = chat_of(tmp_path, tool_format="hermes")
    assert [prompt_for(chat, [say("user", "?")], tools=t).text for t in ([], TOOLS)] == ["user: ?|", "F|?|"]


def test_arguments_of_any_depth_are_written_or_refused(tmp_path):
    chat = chat_of(write_template_folder(tmp_path, CALLS), tool_format="hermes")
    for depth in (10, *range(300, 1000, 50), 100_000):
        arguments = '{"x": [' * depth + "]}" * depth
        messages = [say("user", "?"), say("assistant", tool_calls=[call("a", "f", arguments)])]
        with suppress(InvalidRequest) if 10 < depth < 100_000 else nullcontext():
            assert "]}" * depth in prompt_for(chat, messages, tools=TOOLS).text


@pytest.mark.parametrize(
    ("template", "expected"), [(ANY, "user: 1|user: 2|"), (ALTERNATES, "user: 1\n\n2|")], ids=["any", "not"]
)
def test_adjacent_user_messages_are_joined_only_where_roles_must_alternate(tmp_path, template, expected):
    """codex sends its environment as a message of its own."""
    chat = chat_of(write_template_folder(tmp_path, template))
    assert prompt_for(chat, [say("user", "1"), say("user", "2")]).text == expected
