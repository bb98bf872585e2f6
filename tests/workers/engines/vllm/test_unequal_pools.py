"""A worker of one CPU rank and one of two, each as the other's prefill worker, beside a plain vLLM."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.completions import prompt_of
from tests.support.engines import request
from tests.support.tiny_mla import write_mla
from tests.support.vllm_workers import (
    Remote,
    needs_vllm,
    stop_here,
    worker_config,
    worker_process,
    write_hybrid,
)
from tests.workers.engines.vllm.test_single_vllm import COUNT, single_vllm
from workers.engines.registry import load_engine
from workers.server.worker import Worker

pytestmark = [needs_vllm, pytest.mark.full, pytest.mark.timeout(1800)]

LENGTHS = [2, 33, 50, 130, 200]


def config_of(model, ranks, transport):
    options = {"tensor_parallel_size": ranks, "max_model_len": 1024}
    config = worker_config("decode", model, options, transport=transport, silence_seconds=60)
    return replace(config, engine=replace(config.engine, pool_ranks=(1, 2)))


@pytest.mark.parametrize(
    ("write", "transport"), [(write_hybrid, "nixl"), (write_mla, "nixl"), (write_hybrid, "grpc")]
)
async def test_either_direction_gives_a_single_vllms_tokens(write, transport, tmp_path):
    model, prompts = write(tmp_path), [prompt_of(length, "unequal") for length in LENGTHS]
    async with worker_process(config_of(model, 2, transport)) as ready:
        config = config_of(model, 1, transport)
        expected, (engine, shards) = await asyncio.gather(
            asyncio.to_thread(list, single_vllm(model, prompts)), asyncio.to_thread(load_engine, config)
        )
        worker = Worker(config, engine, shards)
        await worker.start()
        one, two = Remote(worker.address), await ready()
        try:
            # Otherwise a router would not pair them.
            assert (await one.client.status()).fingerprint == (await two.client.status()).fingerprint
            moved = []
            for salt, source, sink in ((b"up", one, two), (b"down", two, one)):
                computed = await sink.metric("baton_prompt_tokens_total")
                asked = [request(prompt, COUNT, salt=salt) for prompt in prompts]
                answers = await asyncio.gather(*(sink.ask(each, source) for each in asked))
                assert await sink.metric("baton_prompt_tokens_total") == computed + len(prompts)
                for answer, (tokens, logprobs) in zip(answers, expected, strict=True):
                    assert answer.tokens == tokens
                    assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)
                moved.append(await sink.metric("baton_transfer_bytes_total", transport=transport))
            # Each rank needs all of MLA's cache, and only its own heads of another.
            assert moved[0] == moved[1] * (2 if write is write_mla else 1) > 0
            await one.idle(), await two.idle()
        finally:
            await one.client.close()
            await stop_here(worker, engine)
