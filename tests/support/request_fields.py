"""Checks of `min_p`, `min_tokens`, the thinking budget and prompt scores on a tiny Llama, for any engine.

`ask(request, handoff)` gives a decode worker's `Answer`.
"""

import asyncio
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from tests.support.engines import random_tokens, request
from tests.support.oracle import assert_penalized
from tests.support.tiny_llama import EOS
from workers.api.request import Finish, Sampling, ThinkingBudget


async def check_limits(ask, model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    letters = {tokenizer.token_to_id(letter): 60.0 for letter in "abcdef"}
    sampling = Sampling(temperature=2, min_p=0.1, logit_bias={**letters, EOS: 100.0}, seed=3)
    budget = ThinkingBudget(3, "", "</t>", tokenizer.encode("</t>").ids)
    for seed, grammar in enumerate([None, 'start: /[a-f]*/ "</t>" /[a-f]*/']):
        limits = {"min_tokens": 9, "thinking_budget": budget, "grammar": grammar, "stop_tokens": [EOS]}
        asked = request(random_tokens(40, f"limits {seed}"), 20, sampling, **limits)
        whole = await ask(asked, True)
        text = tokenizer.decode(whole.tokens)
        assert (text[3:7], len(text), whole.tokens[-1], whole.finish) == ("</t>", 9, EOS, Finish.STOP)
        for given, handoff in [(2, False), (5, True), (9, False)]:
            rest = await ask(
                replace(asked, id=f"{asked.id} {given}", generated=whole.tokens[:given]), handoff
            )
            assert rest.tokens == whole.tokens[given:]


async def check_min_p(ask):
    async def tokens(**sampling):
        return (await ask(request(random_tokens(9, "min_p"), 5, Sampling(**sampling)), True)).tokens

    assert await tokens(temperature=2, min_p=1) == await tokens(temperature=0) != await tokens(temperature=2)


async def check_penalties(ask, model):
    """Side by side, and of unlike lengths, so that each must keep to its own prompt."""

    async def check(number, sampling):
        asked = request(random_tokens(150, f"penalties {number}"), 12 + 3 * number, sampling)
        tokens = (await ask(asked, True)).tokens
        assert_penalized(model, asked, tokens)
        rest = await ask(replace(asked, id=f"{asked.id} resumed", generated=tokens[:7]), True)
        assert rest.tokens == tokens[7:]

    bias = {70: 30.0, 71: 25.0, 72: 20.0}
    samplings = [
        Sampling(0, repetition_penalty=3),
        Sampling(0, repetition_penalty=0.5, presence_penalty=1, frequency_penalty=2),
        Sampling(0, repetition_penalty=2, frequency_penalty=1.5, logit_bias=bias),
        Sampling(0, frequency_penalty=2, logit_bias=bias),
        Sampling(0),
    ]
    await asyncio.gather(*(check(*each) for each in enumerate(samplings)))


async def check_prompt_scores(ask):
    """The prompt is cached, and is longer than a step."""
    answer = await ask(request(start := random_tokens(125, "scores"), 6, Sampling(logprobs=2)), True)
    prompt = [*start, *answer.tokens]
    scored = await ask(request(prompt, 2, prompt_logprobs=2), True)
    rows = list(scored.outputs[0].prompt_scores.rows(2))
    assert (len(rows), scored.cached_tokens, scored.outputs[1].prompt_scores) == (len(prompt) - 1, 0, None)
    for row, output in zip(rows[len(start) - 1 :], answer.outputs, strict=True):
        assert row.logprob == pytest.approx(output.logprob, abs=1e-4)
        assert dict(row.top_logprobs) == pytest.approx(dict(output.top_logprobs), abs=1e-4)
        assert (row.rank == 1) == (output.token == output.top_logprobs[0][0])
    for length in (1, 2):
        short = await ask(request(prompt[:length], 1, prompt_logprobs=0), False)
        expected = [row.logprob for row in rows[: length - 1]]
        assert list(short.outputs[0].prompt_scores.logprobs) == pytest.approx(expected, abs=1e-4)
