"""A prompt's scores, however its steps fall."""

from dataclasses import replace

import pytest

from tests.support.damage import cached_page, flip
from tests.support.deepseek import write_variant
from tests.support.engines import random_tokens, request, running
from tests.support.tiny_llama import write_tiny_llama
from workers.api.request import Sampling
from workers.engines.torch.scheduler import SCORED_TOKENS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


async def scores(driver, prompt):
    return (await driver.generate(request(prompt, 1, prompt_logprobs=2))).outputs[0].prompt_scores


@pytest.mark.parametrize("variant", ["v4", "v32"])
async def test_they_are_the_very_logprobs_of_generating_the_tokens(tmp_path, variant):
    async with running(write_variant(variant, tmp_path), chunk_tokens=16, deterministic=True) as driver:
        answer = await driver.generate(request(start := random_tokens(28), 8, Sampling(logprobs=2)))
        rows = list((await scores(driver, [*start, *answer.tokens])).rows(2))[len(start) - 1 :]
        assert [(row.logprob, row.top_logprobs) for row in rows] == [bits[1:] for bits in answer.bits]


async def test_a_step_takes_few_rows_of_logits_however_large_its_chunks(model):
    async with running(model, chunk_tokens=4096) as driver:
        network, rows = driver.engine.runner.model, []
        forward = network.forward
        network.forward = lambda batch, cache: (rows.append(len(batch.logit_rows)), forward(batch, cache))[1]
        asked = [
            request(random_tokens(length), 2, prompt_logprobs=0) for length in (1, 300, SCORED_TOKENS + 1)
        ]
        answers = await driver.generate_all(asked)
        driver.assert_idle()
    assert max(rows) <= SCORED_TOKENS + len(asked)
    for each, answer in zip(asked, answers, strict=True):
        assert len(answer.outputs[0].prompt_scores.logprobs) == len(each.prompt) - 1
        assert answer.outputs[1].prompt_scores is None


async def test_a_prompt_that_meets_damage_halfway_is_scored_anew(model):
    """The pages that it fills are swapped for their twins in the cache, and one of those is damaged."""
    async with running(model, chunk_tokens=16) as driver:
        right = await scores(driver, prompt := random_tokens(70))
        await flip(driver.engine, "kv", cached_page(driver.engine, prompt, "kv", 1))
        assert await scores(driver, prompt) == right
        assert driver.engine.stats().damaged_pages == 1


async def test_a_resumed_request_uses_the_cache_and_scores_nothing(model):
    async with running(model) as driver:
        whole = await driver.generate(asked := request(random_tokens(40), 4, prompt_logprobs=1))
        rest = await driver.generate(replace(asked, id="again", generated=whole.tokens[:2]))
    assert (rest.bits, rest.cached_tokens, rest.outputs[0].prompt_scores) == (whole.bits[2:], 32, None)
