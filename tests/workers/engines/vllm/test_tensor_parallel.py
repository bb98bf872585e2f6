"""Workers of two CPU ranks each: every rank is a process with its own half of the heads."""

import asyncio
from dataclasses import replace

import psutil
import pytest

from tests.support.engines import random_tokens, request
from tests.support.vllm_workers import (
    Remote,
    Tap,
    needs_vllm,
    stop_here,
    worker_config,
    worker_process,
    write_hybrid,
)
from workers.engines.registry import load_engine
from workers.server.worker import Worker

pytestmark = [needs_vllm, pytest.mark.full, pytest.mark.timeout(1800)]

OPTIONS = {"tensor_parallel_size": 2}


async def test_a_request_commits_only_when_every_rank_has(tmp_path):
    model = write_hybrid(tmp_path)
    async with worker_process(worker_config("prefill", model, OPTIONS)) as ready:
        config = worker_config("decode", model, OPTIONS, silence_seconds=60)
        engine, shards = await asyncio.to_thread(load_engine, config)
        first, second = map(Tap, shards)
        worker = Worker(config, engine, [first, second])
        await worker.start()
        sink, source = Remote(worker.address), await ready()

        async def assert_right(length):
            asked = request(random_tokens(length))
            before = await sink.metric("baton_prompt_tokens_total")
            answer = await sink.ask(asked, source)
            assert await sink.metric("baton_prompt_tokens_total") == before + 1
            alone = await sink.ask(replace(asked, id="alone", salt=b"alone"))
            assert answer.tokens == alone.tokens
            assert answer.logprobs == pytest.approx(alone.logprobs, abs=1e-4)

        try:
            blocks = await sink.idle()
            await assert_right(200)
            # Each rank holds one of the two heads.
            assert {plane.page_bytes for plane in engine.layout.planes} == {32 * 2 * 32 * 4}

            early = []

            async def lag(plane, pages):
                await asyncio.sleep(1)
                early.append(await sink.metric("baton_handoffs_total", outcome="committed") - 1)

            second.faults = [lag]
            await assert_right(201)
            assert early == [0]

            second.faults = [second.damage]
            await assert_right(202)
            assert await sink.metric("baton_handoffs_total", outcome="damaged") == 1
            assert await sink.idle() == await source.idle() == blocks

            ranks = [
                child for child in psutil.Process(source.process.pid).children() if "Worker" in child.name()
            ]
            assert len(ranks) == 2
            ranks[1].kill()
            await source.until(lambda status: not status.healthy)
            assert len((await sink.ask(request(random_tokens(203)), source)).tokens) == 8
            assert await sink.idle() == blocks
        finally:
            await sink.client.close()
            await stop_here(worker, engine)
