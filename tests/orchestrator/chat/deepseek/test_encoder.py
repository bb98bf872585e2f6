import hashlib

import pytest

from orchestrator.chat.conversation import Conversation, Message, ResponseFormat, Tool, ToolChoice
from orchestrator.chat.deepseek import wording
from orchestrator.chat.deepseek.encoder import encode
from orchestrator.chat.deepseek.profiles import PROFILES, V4, V4_0731, V32, V41
from orchestrator.chat.deepseek.wording import ASSISTANT, BOS, EOS, USER
from orchestrator.config.errors import InvalidRequest
from tests.support.prompts import READ, assistant, call, result, system, user

TWO_TURNS = [user("u1"), assistant("a1", "r1"), user("u2")]


def render(profile, *messages, **options):
    return encode(Conversation(messages, **options), profile).text


@pytest.mark.parametrize(
    ("profile", "effort", "expected"),
    [
        (V32, "max", ""),
        (V4, None, ""),
        (V4, "high", ""),
        (V4, "max", wording.ABSOLUTE_EFFORT),
        (V4_0731, "low", ""),
        (V4_0731, None, wording.ABSOLUTE_EFFORT),
        (V4_0731, "max", wording.BEYOND_EFFORT),
        (V41, "low", wording.SYSTEM + wording.numeric_effort(50)),
    ],
    ids=lambda value: getattr(value, "name", str(value)[:26]),
)
def test_effort_is_written_only_in_thinking_mode(profile, effort, expected):
    assert render(profile, user("u"), effort=effort) == f"{BOS}{expected}{USER}u{ASSISTANT}<think>"
    assert render(profile, user("u"), effort=effort, thinking=False) == f"{BOS}{USER}u{ASSISTANT}</think>"


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_which_earlier_reasoning_stays(profile):
    kept, dropped = f"{ASSISTANT}<think>r1</think>a1", f"{ASSISTANT}</think>a1"
    assert dropped in render(profile, *TWO_TURNS)
    assert kept in render(profile, *TWO_TURNS, drop_thinking=False)
    assert (dropped if profile is V32 else kept) in render(profile, *TWO_TURNS, tools=[READ])
    assert dropped in render(profile, *TWO_TURNS, tools=[READ], drop_thinking=False, thinking=False)


@pytest.mark.parametrize("profile", [V4, V4_0731, V41], ids=lambda profile: profile.name)
def test_with_tools_each_prompt_extends_the_one_before(profile):
    messages = [system("s"), user("u"), assistant("", "r", call("1")), result("1", "x"), system("late")]
    messages += [assistant("a"), user("v")]
    for end in (2, 5):
        assert render(profile, *messages, tools=[READ]).startswith(
            render(profile, *messages[:end], tools=[READ])
        )


def test_tool_definitions_are_written_as_sent():
    tool = Tool({"strict": True, "parameters": {"z": "é", "a": 1}, "name": "f"})
    assert '\n{"strict": true, "parameters": {"z": "é", "a": 1}, "name": "f"}\n' in render(V4, tools=[tool])


def test_a_required_call_changes_the_grammar_not_the_prompt():
    options = {"tools": [READ], "thinking": False}
    assert render(V4, user("u"), tool_choice=ToolChoice("required"), **options) == render(
        V4, user("u"), **options
    )


def test_a_call_without_parameters_leaves_a_blank_line():
    assert '<｜DSML｜invoke name="read">\n\n</｜DSML｜invoke>' in render(
        V4, user("u"), assistant("", "", call())
    )


def test_later_system_messages_stay_in_place():
    text = render(
        V4, system("s"), system("t"), user("u"), assistant("a"), system("x"), user("v"), system("y")
    )
    assert text == f"{BOS}s\n\nt{USER}u{ASSISTANT}</think>a{EOS}x{USER}v\n\ny{ASSISTANT}<think>"


def test_an_assistant_may_come_first_twice_and_last():
    text = render(V4, assistant("a"), assistant("b"), user("u"), assistant("c", "r"))
    opening = f"{BOS}{ASSISTANT}</think>a{EOS}{ASSISTANT}</think>b{EOS}"
    assert text == f"{opening}{USER}u{ASSISTANT}<think>r</think>c{EOS}{ASSISTANT}<think>"


@pytest.mark.parametrize(
    ("last", "thinking", "ending", "in_reasoning"),
    [
        (assistant("a", "r"), True, "<think>r</think>a", False),
        (assistant("a"), True, "<think></think>a", False),
        (assistant("", "r"), True, "<think>r", True),
        (assistant("a", "r"), False, "</think>a", False),
        (assistant(), False, "</think>", False),
    ],
)
def test_continuing_an_answer(last, thinking, ending, in_reasoning):
    encoded = encode(Conversation([user("u"), last], thinking=thinking, continue_last=True), V4)
    assert (encoded.text, encoded.in_reasoning) == (f"{BOS}{USER}u{ASSISTANT}{ending}", in_reasoning)


@pytest.mark.parametrize("messages", [[], [user("u")], [user("u"), assistant("", "", call())]])
def test_what_cannot_be_continued_is_refused(messages):
    with pytest.raises(InvalidRequest, match="can be continued"):
        render(V4, *messages, continue_last=True)


def test_v32_results_interrupt_the_assistants_turn():
    block = (
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="read">\n'
        '<｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜function_calls>{EOS}"
    )
    results = "\n\n<function_results>\n<result>x</result>\n</function_results>\n\n"
    round_ = [assistant("", "r", call("1", n=1)), result("1", "x")]
    assert render(V32, user("u"), *round_, user("v"), *round_) == (
        f"{BOS}{USER}u{ASSISTANT}</think>{block}{results}</think>"
        f"{USER}v{ASSISTANT}<think>r</think>{block}{results}<think>"
    )


def test_v32_has_no_marker_for_a_reminder():
    assert render(V32, system("s"), Message("latest_reminder", "t")) == f"{BOS}s\n\nt{ASSISTANT}<think>"


def test_v32_preamble_is_the_reference_encoders():
    """The digest is of what vLLM's and SGLang's copies of `encoding_dsv32.py` write, less blank lines.

    Those copies have lost the blank lines in the instructions. The paragraphs are as in DeepSeek's vector.
    """
    text = render(
        V32, system("s"), user("u"), tools=[READ], response_format=ResponseFormat({"type": "object"})
    )
    digest = hashlib.sha256(text.replace("\n\n", "\n").encode()).hexdigest()
    assert digest == "b589fc174f074fc98263a775543bb51d04b7d6a998fe8200346c3f239e6455e4"
    starts = " ".join(paragraph.split()[0] for paragraph in text.split("\n\n")[1:])
    assert (
        starts
        == "## You String If <｜DSML｜function_calls> <function_results> <think>...thinking Here ## You"
    )
