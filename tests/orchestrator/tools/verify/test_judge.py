import pytest

from orchestrator.tools.client.answer import Answer, Scored
from orchestrator.tools.verify.conversations import Turn
from orchestrator.tools.verify.judge import chance_of, compare, problems

TURN = Turn([], "K1234")
TIE, FLIPPED = {"a": -0.69, "b": -0.7}, {"b": -0.68, "a": -0.71}


def greedy(top, text=None, **fields):
    token = max(top, key=top.get)
    return Answer(content=text or token, scored=[Scored(token, top[token], top)], **fields)


def flat(tokens):
    return greedy({token: -6 - rank / 100 for rank, token in enumerate(tokens)})


@pytest.mark.parametrize(
    ("alone", "loaded", "agreement", "kinds"),
    [
        (greedy(TIE), greedy(TIE), "same", []),
        (greedy(TIE), greedy(FLIPPED), "rounding", []),
        (greedy({"a": -0.1}), greedy({"a": -0.2}), "rounding", []),
        (greedy({"a": -0.1}), greedy({"a": -1.2}), "corrupt", ["diverged"]),
        # Sure alone and a tie under load, and the reverse.
        (greedy({"a": -0.01, "b": -5}), greedy(FLIPPED), "corrupt", ["diverged"]),
        (greedy(TIE), greedy({"b": -0.01, "c": -5}), "corrupt", ["diverged"]),
        (flat("abcde"), flat("cbade"), "rounding", []),
        (flat("abcde"), flat("fghij"), "corrupt", ["diverged"]),
        # After a near tie, a wrong answer may be the model's own; markup from a model that was right is not.
        (greedy(TIE, "K1234"), greedy(FLIPPED, "K9"), "rounding", []),
        (greedy(TIE, "K1234"), greedy(FLIPPED, "K1234<tool_call>"), "corrupt", ["leaked markup"]),
        (greedy(TIE, "K9"), greedy(FLIPPED, "<tool_call>"), "rounding", []),
        # The same tokens cannot give another text.
        (greedy(TIE, "K1234"), greedy(TIE, "K9"), "corrupt", ["lost context"]),
        (Answer(content="It is K1234."), Answer(content="k1234"), "undecided", []),
        (Answer(content="x</think>K1234"), Answer(content="y</think>K1234"), "undecided", []),
        (
            Answer(content="x</think>K1234"),
            Answer(content="x</think>K1234<|im_end|>"),
            "corrupt",
            ["leaked markup"],
        ),
        (Answer(error="no"), Answer(content="<tool_call>"), "unanswered", []),
        (Answer(content="K1234"), Answer(error="too busy", busy=True), "unanswered", []),
        (Answer(content="K1234"), Answer(error="HTTP 500"), "unanswered", ["error"]),
    ],
)
def test_compare(alone, loaded, agreement, kinds):
    comparison = compare(TURN, alone, loaded, tolerance=1)
    assert (comparison.agreement, [fault.kind for fault in comparison.faults]) == (agreement, kinds)


@pytest.mark.parametrize("answer", [Answer(reasoning="K1234"), Answer(content="<think>K1234")])
def test_reasoning_is_not_the_answer(answer):
    assert [problem.kind for problem in problems(TURN, answer)] == ["lost context"]


def test_chance_of_fishers_tea_tasting():
    assert chance_of(4, 0, 4) == pytest.approx(1 / 70)
    assert chance_of(3, 1, 4) == pytest.approx(17 / 70)
