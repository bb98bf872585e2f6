"""The masks of `min_tokens` and the thinking budget, on a tokenizer that spells the think tags in bytes."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support.tiny_llama import CONFIG, EOS, write_tiny_llama
from workers.api.request import Request, ThinkingBudget
from workers.checkpoint.files import locate
from workers.engines.base.matchers import Matchers

EVERY = set(range(CONFIG["vocab_size"]))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def ids(model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture
def allowed(model):
    """What may follow some tokens. It is the same for an answer that grew here and one that resumes."""
    matchers = Matchers(locate(str(model), weights=False))

    async def allowed(tokens, **fields):
        grown, resumed = [
            await matchers.matcher(Request("r", [5], 999, stop_tokens=[EOS, 9], generated=given, **fields))
            for given in ([], tokens)
        ]
        for token in tokens:
            grown.advance(token)
        assert (grown.bitmask() == resumed.bitmask()).all()
        found = set(np.flatnonzero(~grown.forbidden()).tolist())
        assert grown.may_forbid() or found == EVERY
        return found

    return allowed


def budget(ids, tokens, opening=""):
    return ThinkingBudget(tokens, opening, "</think>", ids("</think>"))


async def test_stop_tokens_are_forbidden_until_the_answer_is_long_enough(allowed):
    assert await allowed([7, 7], min_tokens=3) == EVERY - {EOS, 9}
    assert await allowed([7, 7, 7], min_tokens=3) == EVERY


async def test_min_tokens_holds_where_the_grammar_may_go_on_and_yields_where_it_may_not(allowed, ids):
    assert await allowed(ids("a"), grammar="start: /a+/") == {*ids("a"), EOS}
    assert await allowed(ids("a"), grammar="start: /a+/", min_tokens=3) == {*ids("a")}
    assert await allowed([], grammar='start: ""', min_tokens=3) == {EOS}


@pytest.mark.parametrize(
    ("opening", "tokens", "answer", "forced"),
    [
        ("", 0, "", "<"),
        ("", 3, "ab", None),
        ("", 3, "abc", "<"),
        ("", 3, "abc</th", "i"),
        ("", 3, "abc</think>", None),
        ("", 3, "a</", "t"),
        ("", 12, "a</think>the answer", None),
        ("<think>", 9, "<think>ab", "<"),
        ("<think>", 9, "\n\n<think>", "<"),
        ("<think>", 0, "<thi", None),
        ("<think>", 0, "<think>", "<"),
        ("<think>", 3, "No <think> here", None),
    ],
)
async def test_open_reasoning_is_closed_at_the_budget(allowed, ids, opening, tokens, answer, forced):
    found = await allowed(ids(answer), thinking_budget=budget(ids, tokens, opening))
    assert found == (set(ids(forced)) if forced else EVERY)


async def test_reasoning_may_finish_its_character_but_not_for_ever(allowed, ids):
    limit, (lead, *_) = budget(ids, 1), ids("🎲")
    assert await allowed(ids("🎲")[:3], thinking_budget=limit) == EVERY
    assert await allowed(ids("🎲"), thinking_budget=limit) == set(ids("<"))
    assert await allowed([lead] * 9, thinking_budget=limit) == set(ids("<"))


async def test_the_budget_waits_until_the_grammar_allows_the_closing_tag(allowed, ids):
    fields = {"grammar": 'start: /a{3,}/ "</think>" "b"', "thinking_budget": budget(ids, 1), "min_tokens": 50}
    assert await allowed(ids("aa"), **fields) == set(ids("a"))
    assert await allowed(ids("aaa"), **fields) == set(ids("<"))
    assert await allowed(ids("aaa</think>"), **fields) == set(ids("b"))
