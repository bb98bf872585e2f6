import asyncio

import pytest

from tests.support import queueing
from tests.support.engines import request, running
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import until
from workers.api.request import Finish
from workers.server.probing.answers import probe

TOKENS = 512


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("model"))


async def test_quarantine_blocks_nothing_that_fits(model):
    async with running(model, cache_tokens=TOKENS) as driver:
        await queueing.check_that_quarantine_blocks_nothing_that_fits(driver.engine, driver.generate, TOKENS)
        driver.assert_idle()


async def test_priority_stays_within_a_tenant(model):
    async with running(model, cache_tokens=TOKENS) as driver:
        await queueing.check_that_priority_stays_within_a_tenant(driver.engine, driver.generate, TOKENS)


@pytest.mark.parametrize("chunk_tokens", [2, 256])
async def test_a_probe_passes_a_full_worker_and_its_queue(model, chunk_tokens):
    async with running(model, max_sequences=2, chunk_tokens=chunk_tokens) as driver:
        asked = [request([5, 6, 7], 100, tenant=tenant) for tenant in "abc"]
        answers = [asyncio.create_task(driver.generate(each)) for each in asked]
        await until(lambda: driver.engine.stats().generated_tokens > 4, period=0)
        assert (await driver.generate(probe(0, 512))).finish is Finish.LENGTH
        assert not any(answer.done() for answer in answers)
        await asyncio.gather(*answers)
        driver.assert_idle()
