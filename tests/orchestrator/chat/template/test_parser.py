from itertools import groupby

import pytest

from orchestrator.chat.events import Content, Reasoning
from orchestrator.chat.template.parser import ThinkParser


@pytest.mark.parametrize(
    ("in_reasoning", "text", "expected"),
    [
        (False, "<think>\nWhy</think>\n\nSo\n", [(Reasoning, "Why"), (Content, "So\n")]),
        (True, "a </b></think>So</think>", [(Reasoning, "a </b>"), (Content, "So</think>")]),
        (False, "\n<think>Why</think>\nSo", [(Reasoning, "Why"), (Content, "So")]),
        (False, "\n</think>\n\n</think>So `</think>`", [(Content, "So `</think>`")]),
        (
            True,
            "Why</think>\n</think>\n<think> opens it",
            [(Reasoning, "Why"), (Content, "<think> opens it")],
        ),
        (True, "Why</think></th", [(Reasoning, "Why"), (Content, "</th")]),
        (False, "\n\n", [(Content, "\n\n")]),
        (True, "cut </thi", [(Reasoning, "cut </thi")]),
        (False, "<thin", [(Content, "<thin")]),
        (False, "\nSay <think>", [(Content, "\nSay <think>")]),
    ],
)
def test_reasoning_is_read_the_same_in_any_chunks(in_reasoning, text, expected):
    for size in range(1, len(text) + 1):
        parser = ThinkParser(may_open=True, in_reasoning=in_reasoning)
        events = [event for at in range(0, len(text), size) for event in parser.feed(text[at : at + size])]
        events += parser.finish(truncated=False)
        assert [(kind, "".join(e.text for e in run)) for kind, run in groupby(events, type)] == expected
