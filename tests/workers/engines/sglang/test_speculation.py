"""SGLang's own EAGLE across the handoff, on a tiny model. The reference for tokens is transformers."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio
from tokenizers import Tokenizer

from tests.support.engines import random_tokens, request
from tests.support.oracle import assert_greedy, distributions
from tests.support.request_fields import check_penalties
from tests.support.sglang_models.drafting import write_drafter
from tests.support.sglang_workers import PAGE, needs_sglang, wiping, worker_config, workers, write_model
from tests.support.tiny_llama import EOS
from transfer.protocol.messages import Cause
from workers.api.request import Finish, Sampling, ThinkingBudget

pytestmark = [needs_sglang, pytest.mark.full, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"))
    options = {
        "speculative_algorithm": "EAGLE",
        "speculative_draft_model_path": str(write_drafter(model, tmp_path_factory.mktemp("drafter"))),
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    }
    configs = [worker_config(role, model, options, {"silence_seconds": 60}) for role in ("prefill", "decode")]
    configs.append(worker_config("decode", model, options, disaggregated=False))
    async with workers(*configs, models="drafting") as (source, sink, single):
        sizes = [(await end.until(lambda status: status.pages.total)).pages.total for end in (source, sink)]
        yield SimpleNamespace(model=model, source=source, sink=sink, single=single, sizes=sizes)


@pytest_asyncio.fixture(loop_scope="module")
async def pair(started):
    """No test loses a page."""
    yield started
    assert [await started.source.idle(), await started.sink.idle()] == started.sizes


async def drafts(pair, worker, prompt, count=24):
    """How many were accepted and rejected for an answer, which must be right."""

    async def counts():
        await worker.idle()
        return [
            await worker.metric("baton_drafted_tokens_total", outcome=o) for o in ("accepted", "rejected")
        ]

    before = await counts()
    answer = await worker.ask(request(prompt, count), *([pair.source] if worker is pair.sink else []))
    assert len(answer.tokens) == count
    assert_greedy(pair.model, prompt, answer.tokens, answer.logprobs)
    return [new - old for new, old in zip(await counts(), before, strict=True)]


async def test_the_drafter_drafts_after_a_handoff_as_it_does_without_one(pair):
    start = random_tokens(4 * PAGE, "drafts")
    # The last two share cached pages with the one before, but not the token that the drafter saw after them.
    prompts = [[7], random_tokens(PAGE + 1), random_tokens(200), start, [*start, 8, 9], [*start, 10, 9]]
    found = [await drafts(pair, pair.sink, prompt) for prompt in prompts]
    assert found == [await drafts(pair, pair.single, prompt) for prompt in prompts]
    assert all(map(sum, zip(*found, strict=True)))
    assert not await pair.sink.metric("baton_handoffs_total", outcome=Cause.DAMAGED)


async def test_without_its_pages_the_drafter_would_do_worse(pair):
    prompt = random_tokens(150, "wiped")
    accepted, _ = await drafts(pair, pair.sink, prompt)
    with wiping(pair.sink, "draft_kv"):
        assert (await drafts(pair, pair.sink, prompt))[0] < accepted


async def test_sixteen_at_once_are_right(pair):
    asked = [request(random_tokens(5 + 11 * number, "load"), 1 + 2 * number) for number in range(16)]
    answers = await asyncio.gather(*(pair.sink.ask(one, pair.source) for one in asked))
    for one, answer in zip(asked, answers, strict=True):
        assert (len(answer.tokens), answer.finish) == (one.max_tokens, Finish.LENGTH)
        assert_greedy(pair.model, one.prompt, answer.tokens, answer.logprobs)


async def test_a_stop_token_among_accepted_drafts_ends_the_answer(pair):
    prompt = random_tokens(120, "stop")
    whole = (await pair.sink.ask(request(prompt, 10), pair.source)).tokens
    for token in whole:
        answer = await pair.sink.ask(request(prompt, 10, stop_tokens=[token]), pair.source)
        assert (answer.tokens, answer.finish) == (whole[: whole.index(token) + 1], Finish.STOP)


async def test_an_answer_may_fill_the_context(pair):
    answer = await pair.sink.ask(request([5] * (pair.sink.engine.max_length - 6), 20), pair.source)
    assert (len(answer.tokens), answer.finish) == (6, Finish.LENGTH)


async def test_penalties_hold_for_drafts_and_logprobs_stay_the_models_own(pair):
    sampling = Sampling(0, frequency_penalty=1.5, logit_bias={70: 4.0}, logprobs=2)
    asked = request(random_tokens(100, "penalties"), 40, sampling)
    answer = await pair.sink.ask(asked, pair.source)
    rows = distributions(pair.model, asked.prompt, answer.tokens)
    for at, (output, row) in enumerate(zip(answer.outputs, rows, strict=True)):
        assert output.logprob == pytest.approx(row[output.token].item(), abs=1e-3)
        assert [token for token, _ in output.top_logprobs] == row.topk(2).indices.tolist()
        row = row.clone()
        row[70] += 4
        for token in answer.tokens[:at]:
            row[token] -= 1.5
        assert output.token == row.argmax()
    rest = await pair.sink.ask(replace(asked, id="resumed", generated=answer.tokens[:17]), pair.source)
    assert rest.tokens == answer.tokens[17:]


async def test_bias_and_penalties_apply_as_on_the_other_engines(pair):
    await check_penalties(lambda asked, _: pair.sink.ask(asked, pair.source), pair.model)


async def test_grammars_and_limits_hold_for_drafts(pair):
    tokenizer = Tokenizer.from_file(str(pair.model / "tokenizer.json"))
    prompt = random_tokens(100, "limits")
    free = (await pair.sink.ask(request(prompt, 16), pair.source)).tokens
    # The drafts are for the free answer, so they run past each limit.
    closing = tokenizer.encode("</t>").ids
    for tokens in range(1, 6):
        budget = ThinkingBudget(tokens, "", "</t>", closing)
        answer = await pair.sink.ask(request(prompt, 18, thinking_budget=budget), pair.source)
        cut = answer.tokens.index(closing[0], tokens)
        assert answer.tokens[: cut + len(closing)] == free[:cut] + closing
        # Reasoning may overrun its budget only to finish a character.
        assert all(tokenizer.decode(free[:end]).endswith("\ufffd") for end in range(tokens, cut))
    eager = Sampling(0, logit_bias={EOS: 100.0})
    answer = await pair.sink.ask(request(prompt, 20, eager, min_tokens=6, stop_tokens=[EOS]), pair.source)
    assert answer.tokens == [*free[:6], EOS]
    answer = await pair.sink.ask(request(prompt, 20, grammar='start: /[a-z]{7}/ "!"'), pair.source)
    text = tokenizer.decode(answer.tokens)
    assert (text[:7].isalpha(), text[7:], answer.finish) == (True, "!", Finish.STOP)


@pytest.mark.parametrize(("sampling", "words"), [(Sampling(0, min_p=0.1), "min_p"), (Sampling(), "greedily")])
async def test_sampling_that_sglang_would_not_honour_is_refused(pair, sampling, words):
    (output,) = (await pair.sink.outcome(request([5, 6], 4, sampling), pair.source)).outputs
    assert (output.finish, words in output.error) == (Finish.INVALID, True)
