"""Drafts change no token and no logprob, on any model, whichever of them are right."""

import asyncio
import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from tests.support.deepseek import VARIANTS, write_variant
from tests.support.engines import Answer, hand_off, random_tokens, request, running
from tests.support.tiny_llama import EOS, write_tiny_llama
from transfer.pages.prefix import Prefix
from workers.api.request import Finish, Request, Sampling, ThinkingBudget
from workers.engines.base.sequence import State
from workers.engines.torch import drafting
from workers.engines.torch.drafting import FULL_STEP_TOKENS, Drafter
from workers.engines.torch.sequence import PagedSequence

SEEDED = Sampling(temperature=0.9, seed=7, logprobs=3)
QUICK = ["llama", "v4", "v32"]
MODELS = [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in ["llama", *VARIANTS]]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def texts(monkeypatch):
    """Random models copy nothing, so here the guesses come from these texts. One in four is wrong."""
    texts, rng = [], random.Random(0)

    class Oracle:
        def __init__(self, tokens):
            self.tokens = tokens

        def guesses(self):
            known = self.tokens.tolist()
            rest = next((text[len(known) :] for text in texts if text[: len(known)] == known), [])
            for token in [*rest, *[5] * 20]:
                yield token ^ (rng.random() < 0.25), 1.0

    monkeypatch.setattr(drafting, "PromptLookup", Oracle)
    return texts


async def plain_answers(model, requests, texts, **settings):
    async with running(model, speculate=0, **settings) as plain:
        answers = await plain.generate_all(requests)
        assert drafts(plain) == (0, 0)
    texts += [[*asked.prompt, *answer.tokens] for asked, answer in zip(requests, answers, strict=True)]
    return answers


def drafts(driver):
    stats = driver.engine.stats()
    return stats.accepted_drafts, stats.rejected_drafts


def cached_bytes(engine):
    return {
        (plane.name, key): engine.store.gather(plane.name, [page])
        for plane in engine.layout.planes
        # A tail drops a group once it is pooled, so the rest of its page depends on where steps ended.
        if plane.lookback != 0
        for page in range(engine.pins[plane.name].size)
        if (key := engine.pins[plane.name].key(page))
    }


@pytest.mark.parametrize("name", MODELS)
async def test_the_bits_and_the_cached_pages_are_those_without_drafts(name, llama, tmp_path, texts):
    model = llama if name == "llama" else write_variant(name, tmp_path)
    # The answers cross pages, windows, groups of each ratio and a resume point.
    requests = [request(random_tokens(108), 30, SEEDED), request(random_tokens(121), 20)]
    async with running(model, speculate=0) as plain, running(model) as driver:
        expected = await plain.generate_all(requests)
        texts += [[*asked.prompt, *answer.tokens] for asked, answer in zip(requests, expected, strict=True)]
        assert await driver.generate_all(requests) == expected
        accepted, rejected = drafts(driver)
        assert accepted > 15 and rejected > 5
        assert driver.engine.stats().generated_tokens == 50
        assert cached_bytes(driver.engine) == cached_bytes(plain.engine)

        following = request([*texts[0], 9], 3)
        assert (warm := await driver.generate(following)) == await plain.generate(following)
        assert warm.cached_tokens == driver.engine.layout.resume_point(128) >= 96
        handed = await hand_off(plain, driver, replace(requests[0], salt=b"handed"))
        assert handed.bits == expected[0].bits
        assert drafts(driver)[0] > accepted
        driver.assert_idle()


@pytest.mark.parametrize("name", ["llama", pytest.param("v4", marks=pytest.mark.full)])
async def test_preemption_and_a_move_keep_the_bits(name, llama, tmp_path, texts):
    model = llama if name == "llama" else write_variant(name, tmp_path)
    requests = [request(random_tokens(length), 60, SEEDED) for length in (100, 110)]
    expected = await plain_answers(model, requests, texts)
    async with running(model, cache_tokens=272, chunk_tokens=64) as tight, running(model) as sink:
        assert await tight.generate_all(requests) == expected
        assert tight.engine.stats().preemptions and all(drafts(tight))
        tight.assert_idle()

        for given in (3, 14, 25):
            tight.engine.add(asked := replace(requests[0], id=f"moved {given}", salt=bytes([given])))
            outputs = [await tight.queues[asked.id].get() for _ in range(given)]
            tight.engine.set_aside(asked.id)
            while not outputs[-1].finish:
                outputs.append(await tight.queues[asked.id].get())
            assert outputs.pop().finish is Finish.MOVED
            computed = tight.engine.stats().prompt_tokens
            rest = await hand_off(tight, sink, replace(asked, generated=Answer(outputs).tokens))
            assert Answer(outputs + rest.outputs).bits == expected[0].bits
            assert tight.engine.stats().prompt_tokens == computed, "the pages that it kept were handed over"
            tight.engine.cancel(asked.id)
        tight.assert_idle()


async def test_drafts_may_follow_tokens_that_are_computed_again(llama, texts):
    asked = request(random_tokens(20), 30, SEEDED)
    (expected,) = await plain_answers(llama, [asked], texts)
    async with running(llama) as driver:
        engine, schedule = driver.engine, driver.engine._scheduler.schedule

        def preempt_first():
            for sequence in list(engine._scheduler.running):
                engine._scheduler.restart(sequence)
            return schedule()

        engine._scheduler.schedule = preempt_first
        assert (await driver.generate(asked)).bits == expected.bits
        assert drafts(driver)[0] > 5


async def test_penalties_stops_limits_and_grammars_end_as_without_drafts(llama, texts):
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    budget = ThinkingBudget(7, "", "</t>", tokenizer.encode("</t>").ids)
    letters = {tokenizer.token_to_id(letter): 60.0 for letter in "abcdef"}
    eager = replace(SEEDED, logit_bias={**letters, EOS: 100.0})
    cases = [
        {"sampling": replace(SEEDED, temperature=1.5, top_k=20, top_p=0.9, min_p=0.02)},
        {"sampling": replace(SEEDED, frequency_penalty=1.5, presence_penalty=-3, repetition_penalty=1.3)},
        {"sampling": SEEDED, "stop_tokens": range(0, 256, 16), "min_tokens": 6},
        {"sampling": SEEDED, "grammar": 'start: "n=" /[0-9]{12}/ "."', "stop_tokens": [EOS]},
        {"sampling": eager, "thinking_budget": budget, "min_tokens": 15, "stop_tokens": [EOS]},
        {"sampling": SEEDED, "prompt_logprobs": 1, "max_tokens": 11},
        {"sampling": SEEDED, "max_tokens": 1000},
    ]
    requests = [request(random_tokens(9, n), **{"max_tokens": 40} | case) for n, case in enumerate(cases)]
    expected = await plain_answers(llama, requests, texts, max_length=60)
    assert [len(answer.tokens) for answer in expected[-2:]] == [11, 51]
    assert [answer.finish for answer in expected[2:5]] == [Finish.STOP] * 3
    async with running(llama, max_length=60) as driver:
        for asked, answer in zip(requests, expected, strict=True):
            before = drafts(driver)[0]
            assert await driver.generate(asked) == answer
            assert drafts(driver)[0] > before
            resumed = await driver.generate(replace(asked, generated=answer.tokens[:3]))
            assert resumed.bits == answer.bits[3:]
        driver.assert_idle()


async def test_a_cancel_among_drafts_frees_every_page(llama, texts):
    await plain_answers(llama, [asked := request(random_tokens(14), 100)], texts)
    async with running(llama) as driver:
        driver.engine.add(asked)
        while not drafts(driver)[0]:
            await driver.queues[asked.id].get()
        driver.engine.cancel(asked.id)
        while driver.engine.stats().step_seconds:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        driver.assert_idle()


@pytest.mark.parametrize(
    ("settings", "drafted"), [({}, True), ({"speculate": 0}, False), ({"deterministic": False}, False)]
)
async def test_a_repetition_is_drafted_by_default_but_only_in_deterministic_mode(llama, settings, drafted):
    async with running(llama, **settings) as driver:
        answer = await driver.generate(request([7] * 20, 40, Sampling(logit_bias={7: 100})))
        steps = driver.engine.stats().work.steps
        assert answer.tokens == [7] * 40
        assert drafts(driver) == (40 - steps, 0)
        assert steps < 10 if drafted else steps == 40


def decoding(tokens):
    asked = Request("", tokens, 1000)
    return PagedSequence("", Prefix(tokens), computed=len(tokens) - 1, request=asked, state=State.DECODING)


def chosen(sequences, most=7, budget=100):
    found = Drafter(most, 1000).choose({each: len(each.prefix) for each in sequences}, budget)
    return [len(found.get(each, ())) for each in sequences]


def test_a_fuller_step_gets_fewer_drafts_and_only_likely_ones():
    copying, doubtful = [*range(50), *range(20)], [*range(50), 3, 4]
    assert chosen([decoding(copying)]) == [6]
    assert chosen([decoding(copying)], most=3) == chosen([decoding(copying)], budget=3) == [3]
    assert chosen([decoding(doubtful)]) == [1]
    assert chosen([decoding(doubtful), decoding(copying), decoding(copying)]) == [0, 3, 3]
    assert chosen([decoding(copying) for _ in range(8)]) == [1] * 7 + [0]
    assert not any(chosen([decoding(copying) for _ in range(FULL_STEP_TOKENS)]))
    prompt = PagedSequence("", Prefix(range(FULL_STEP_TOKENS)), state=State.PREFILLING)
    assert chosen([decoding(copying), prompt]) == [0, 0]
