"""What a client may rely on whichever engine runs. One deployment for each, on one tiny model."""

import contextlib
import json
import math
import os
import re
import signal
from collections import Counter

import pytest

from tests.support.completions import body_of, complete, complete_all, prompt_of, streaming, unanswered
from tests.support.contract import CONTEXT, ENGINES, PAGE, assert_answers_outlive, deploy
from tests.support.tiny_llama import EOS
from tests.support.waiting import wait_for


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def baton(engine, tmp_path_factory):
    with deploy(engine, tmp_path_factory.mktemp("model")) as baton:
        yield baton


@pytest.fixture(scope="module", autouse=True)
def pool_sizes(baton):
    """Counted before any request."""
    return page_totals(baton)


def page_totals(baton):
    return {row["role"]: sum(row["pages"].values()) for row in baton.workers()}


def post(baton, prompt, count, **more):
    return baton.http.post("/v1/completions", json=body_of(baton, prompt, count, **more))


def test_load_does_not_change_greedy_answers(baton):
    prompts = [prompt_of(length, "load") for length in (1, 2, 32, 33, 34, 129, 130, 400)]
    for answer in complete_all(baton, prompts, 10):
        alone = complete(baton, answer.prompt, 10)
        assert answer.tokens == alone.tokens
        assert answer.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
    baton.wait_idle()


def test_a_seed_fixes_the_draws(baton):
    prompt = prompt_of(300, "seed")
    first, again, other = (complete(baton, prompt, 16, temperature=1.5, seed=n).tokens for n in (1, 1, 2))
    assert first == again != other


def test_without_a_seed_the_draws_differ(baton):
    prompt = prompt_of(20, "no seed")
    first, again = (complete(baton, prompt, 8, temperature=2, top_p=0.99).tokens for _ in range(2))
    assert first != again


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}])
def test_the_narrowest_cut_is_greedy(baton, cut):
    prompt = prompt_of(20, "cut")
    assert complete(baton, prompt, 12, temperature=2, **cut).tokens == complete(baton, prompt, 12).tokens


def test_draws_follow_the_logprobs(baton):
    reply = post(baton, prompt_of(9, "draws"), 1, temperature=1, top_k=2, n=100, seed=0).json()
    counts = Counter(
        (c["token_ids"][0], round(c["logprobs"]["token_logprobs"][0], 2)) for c in reply["choices"]
    )
    ((_, first), count), ((_, second), _) = counts.items()
    assert count / 100 == pytest.approx(1 / (1 + math.exp(second - first)), abs=0.2)


def test_bias_and_penalties_change_the_choice_but_not_the_logprobs(baton):
    prompt = prompt_of(20, "bias")
    forced = complete(baton, prompt, 30, logit_bias={"77": 100})
    assert forced.tokens == [77] * 30
    assert max(forced.logprobs) < -0.1
    assert len(set(complete(baton, prompt, 30, logit_bias={"77": 20}, frequency_penalty=2).tokens)) > 1
    fresh = complete(baton, prompt, 30, repetition_penalty=2).tokens
    assert fresh != complete(baton, prompt, 30).tokens


def test_top_logprobs_are_the_best_in_order(baton):
    messages = [{"role": "user", "content": "Hello"}]
    reply = baton.openai().chat.completions.create(
        model=baton.model, messages=messages, max_tokens=4, temperature=0, logprobs=True, top_logprobs=5
    )
    entries = reply.choices[0].logprobs.content
    assert len(entries) == 4
    for entry in entries:
        values = [best.logprob for best in entry.top_logprobs]
        assert len(values) == 5
        assert values == sorted(values, reverse=True)
        assert entry.logprob == values[0] < 0


def test_an_answer_ends_at_a_stop_token_its_limit_or_the_context(baton):
    def ending(prompt, count, **more):
        reply = post(baton, prompt, count, **more).json()
        return reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    prompt = prompt_of(20, "end")
    assert ending(prompt, 9, logit_bias={str(EOS): 100}, ignore_eos=False) == ("stop", 1)
    assert ending(prompt, 9, logit_bias={str(EOS): 100}) == ("length", 9)
    assert ending(prompt_of(CONTEXT - 3, "end"), 3) == ("length", 3)


def test_a_grammar_holds(baton):
    word = {"type": "string", "pattern": "^[a-z]{4}$"}
    schema = {
        "type": "object",
        "properties": {"word": word, "sure": {"type": "boolean"}},
        "required": ["word", "sure"],
        "additionalProperties": False,
    }
    reply = baton.openai().chat.completions.create(
        model=baton.model,
        messages=[{"role": "user", "content": "A word, please."}],
        response_format={"type": "json_schema", "json_schema": {"name": "word", "schema": schema}},
        max_tokens=500,
        n=4,
        seed=0,
    )
    for choice in reply.choices:
        answer = json.loads(choice.message.content)
        assert choice.finish_reason == "stop"
        assert re.fullmatch("[a-z]{4}", answer["word"])
        assert isinstance(answer["sure"], bool)


def test_a_token_outside_the_vocabulary_is_refused(baton):
    assert post(baton, [5, 10**6], 1).status_code == 400
    assert post(baton, [5], 1, logit_bias={"1000000": 1}).status_code == 400
    complete(baton, [5], 1)


def test_usage_and_metrics_count_what_was_computed_and_moved(baton, engine):
    names = "prompt_tokens", "generated_tokens", "transfer_bytes"

    def cost(prompt):
        before = [baton.metric(f"baton_{name}_total") for name in names]
        cached = complete(baton, prompt, 5).cached_tokens
        return cached, *(
            baton.metric(f"baton_{name}_total") - old for name, old in zip(names, before, strict=True)
        )

    # Keys and values, of 2 layers, of 2 heads of 32 float32s.
    page_bytes = PAGE * 2 * 2 * 2 * 32 * 4
    prompt = prompt_of(3 * PAGE + 10, "usage")
    (*cold, first_bytes), (*warm, second_bytes) = cost(prompt), cost(prompt)
    assert (cold, warm) == ([0, len(prompt), 5], [3 * PAGE, 10, 5])
    if engine == "sglang":
        # The first token travels too, and the decode worker caches nothing.
        assert 4 * page_bytes < first_bytes == second_bytes < 5 * page_bytes
    else:
        assert (first_bytes, second_bytes) == (4 * page_bytes, page_bytes)


def test_status_shows_a_sequence_until_its_client_hangs_up(baton, engine, pool_sizes):
    baton.wait_idle()
    generated = baton.metric("baton_generated_tokens_total")
    with streaming(baton, prompt_of(100, "cancel"), 3900) as tokens:
        next(tokens)
        (row,) = baton.workers("decode")
        assert row["running"] == 1
        assert row["pages"]["live"] >= 4
        assert page_totals(baton) == pool_sizes
    baton.wait_idle()
    assert baton.metric("baton_generated_tokens_total") - generated < 3900
    assert page_totals(baton) == pool_sizes
    caching = {row["role"] for row in baton.workers() if row["pages"]["cached"]}
    assert caching == ({"prefill"} if engine == "sglang" else {"prefill", "decode"})


def test_hanging_up_during_the_handoff_frees_both_workers(baton, pool_sizes):
    """The source is suspended, so the handoff cannot end before the hang-up has reached the sink."""

    def reserved():
        return [row["pages"]["live"] for row in baton.workers("decode")]

    def counters():
        return [baton.metric(f"baton_{name}_tokens_total") for name in ("prompt", "generated")]

    def computed_despite_a_hang_up(attempt):
        before, (source,) = counters(), baton.workers("prefill")
        os.kill(source["pid"], signal.SIGSTOP)
        try:
            with unanswered(baton, prompt_of(4000, ("early", attempt)), 90):
                wait_for(lambda: reserved() == [4000 // PAGE], "a reservation")
            wait_for(lambda: reserved() == [0], "the reservation's end")
        finally:
            os.kill(source["pid"], signal.SIGCONT)
        wait_for(lambda: baton.workers("prefill"), "the source")
        baton.wait_idle()
        computed, generated = (new - old for new, old in zip(counters(), before, strict=True))
        assert generated == 0
        assert page_totals(baton) == pool_sizes
        return computed

    # The workers greet each other in their first handoff, before any reservation.
    complete(baton, prompt_of(100, "greeting"), 1)
    baton.wait_idle()
    # A source that goes on finds both the lease and its end, and a tiny model may win the race with the end.
    assert any(computed_despite_a_hang_up(attempt) < 3999 for attempt in range(5))


def test_an_answer_resumes_after_its_worker_was_silent(baton):
    @contextlib.contextmanager
    def suspended():
        os.kill(worker["pid"], signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(worker["pid"], signal.SIGCONT)

    (worker,) = baton.workers("decode")
    assert_answers_outlive(baton, 1, suspended(), "baton_request_retries_total")
    assert [row["id"] for row in baton.workers("decode")] == [worker["id"]]


@pytest.mark.full
def test_a_killed_prefill_worker_does_not_change_the_answer(baton):
    prompt, settings = prompt_of(1000, "prefill"), {"temperature": 1, "seed": 5, "frequency_penalty": 0.3}
    (victim,) = baton.workers("prefill")
    with streaming(baton, prompt, 400, **settings) as tokens:
        os.kill(victim["pid"], signal.SIGKILL)
        answer = list(tokens)
    wait_for(lambda: {row["id"] for row in baton.workers("prefill")} - {victim["id"]}, "a new worker", 400)
    assert answer == complete(baton, prompt, 400, **settings).tokens
    baton.wait_idle()
