import json
import random

import pytest

from orchestrator.chat.conversation import Conversation, Message, ToolCall
from orchestrator.chat.deepseek.encoder import encode
from orchestrator.chat.deepseek.history import arrange, parameters
from orchestrator.chat.deepseek.profiles import PROFILES, V4, V32
from orchestrator.chat.past_calls import NO_RESULT
from tests.support.prompts import READ, assistant, call, result, system, user

GAP = NO_RESULT.content


@pytest.mark.parametrize(
    ("calls", "results", "expected"),
    [
        pytest.param(["z", "a"], ["a", "z"], ["1", "0"], id="by call order, not id text"),
        pytest.param(["a", "b", "c"], ["b"], [GAP, "0"], id="a gap before a result is filled"),
        pytest.param(["a", "b"], [], [], id="no results"),
        pytest.param(["a", "a", "b"], ["b", "a", "a"], ["1", "2", "0"], id="duplicate ids"),
        pytest.param(["", ""], ["", ""], ["0", "1"], id="empty ids"),
        pytest.param(["a", "b"], ["", "a"], ["1", "0"], id="a result without an id takes the free call"),
        pytest.param(["", "b"], ["b", "x"], ["1", "0"], id="a call without an id takes the free result"),
        pytest.param(["a", "b"], ["x", "a"], ["1", GAP, "0"], id="a stray answers no call"),
        pytest.param(["a"], ["a", "a"], ["0", "1"], id="answered twice"),
        pytest.param(["a", "b"], ["x", "y"], ["0", "1"], id="all ids rewritten"),
        pytest.param([], ["x"], ["0"], id="no calls"),
    ],
)
def test_results_stand_where_their_calls_do(calls, results, expected):
    messages = [assistant("", None, *map(call, calls)), *(result(id, str(i)) for i, id in enumerate(results))]
    assert [message.content for message in arrange(messages, V4)[1:]] == expected


def test_ids_reused_in_a_later_round_belong_to_that_round():
    first = [assistant("", None, call("a"), call("b")), result("a", "1"), result("b", "2")]
    second = [
        assistant("", None, call("b")),
        assistant("", None, call("a")),
        result("a", "4"),
        result("b", "3"),
    ]
    assert "".join(message.content for message in arrange(first + second, V4)) == "1234"


@pytest.mark.parametrize(("profile", "expected"), [(V4, "1us2"), (V32, "12us")])
def test_results_are_sorted_across_the_messages_between_them(profile, expected):
    messages = [
        assistant("", None, call("a"), call("b")),
        result("b", "2"),
        user("u"),
        system("s"),
        result("a", "1"),
    ]
    assert "".join(message.content for message in arrange(messages, profile)) == expected


@pytest.mark.parametrize("arguments", ["", " \n", "{}", "null", '"{}"'])
def test_empty_arguments_are_no_parameters(arguments):
    assert parameters(arguments) == []


def test_values_keep_their_order_and_type_even_if_encoded_twice():
    arguments = '{"z":" 5\\n","a":5,"m":{"é":[null]}}'
    expected = [("z", " 5\n", True), ("a", "5", False), ("m", '{"é": [null]}', False)]
    assert parameters(arguments) == parameters(json.dumps(arguments)) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": "cu',
        "ls -l",
        "[1]",
        "5",
        '"text"',
        '""',
        '{"a": NaN}',
        '{"a": 1e999}',
        "{}{}",
        '{"a":' * 100_000,
    ],
    ids=lambda arguments: arguments[:12],
)
def test_other_arguments_are_kept_as_one_string(arguments):
    assert parameters(arguments) == [("arguments", arguments, True)]


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_any_order_of_messages_arrives_whole_and_opens_an_answer(profile):
    rng = random.Random(0)
    for _ in range(500):
        messages, texts = [], []
        for i in range(rng.randrange(9)):
            role = rng.choice(["system", "user", "assistant", "assistant", "tool", "tool", "latest_reminder"])
            count = rng.randrange(3) if role == "assistant" else 0
            calls = [ToolCall(rng.choice(["", "a", "b"]), "read", f"[call {i} {n}") for n in range(count)]
            reasoning = f"[reasoning {i}]" if role == "assistant" else None
            messages.append(Message(role, f"[text {i}]", reasoning, calls, rng.choice(["", "a", "b", "c"])))
            texts += filter(None, [f"[text {i}]", reasoning, *(call.arguments for call in calls)])
        prompt = encode(Conversation(messages, [READ], drop_thinking=False), profile).text
        assert [prompt.count(text) for text in texts] == [1] * len(texts)
        assert prompt.endswith(("<｜Assistant｜><think>", "</function_results>\n\n<think>"))


@pytest.mark.timeout(60)
def test_very_many_calls_and_turns():
    """A search of the calls for each result, or of the history for each turn, would take minutes."""
    count = 30_000
    calls = [ToolCall(str(i), "read", "") for i in range(count)]
    results = [result(str(i), f"[{i}]") for i in reversed(range(count))]
    text = encode(Conversation([assistant("", None, *calls), *results, *[assistant("a")] * count]), V4).text
    assert "\n\n".join(f"<tool_result>[{i}]</tool_result>" for i in range(count)) in text
