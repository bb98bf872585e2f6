"""A worker of one CPU rank and one of two, each as the other's prefill worker, beside a plain vLLM."""

import asyncio
import json
from dataclasses import replace

import pytest

from tests.support.cluster import serve
from tests.support.completions import complete_all, prompt_of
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
from tests.workers.engines.vllm.test_single_vllm import COUNT, OPTIONS, single_vllm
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
    # As Baton sets it.
    flags = ['--compilation-config={"custom_ops": ["none"]}'] if write is write_mla else []
    async with worker_process(config_of(model, 2, transport)) as ready:
        config = config_of(model, 1, transport)
        expected, (engine, shards) = await asyncio.gather(
            asyncio.to_thread(list, single_vllm(model, prompts, *flags)),
            asyncio.to_thread(load_engine, config),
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


@pytest.mark.parametrize("larger", ["prefill", "decode"])
def test_baton_serve_pairs_pools_of_unequal_sizes(larger, tmp_path):
    model, prompts = write_hybrid(tmp_path), [prompt_of(length, "unequal") for length in LENGTHS]
    expected = list(single_vllm(model, prompts))
    flags = {"vllm_options": json.dumps(OPTIONS), f"{larger}_vllm_options": '{"tensor_parallel_size": 2}'}
    with serve(model, engine="vllm", dtype="float32", max_length=1024, threads=1, **flags) as baton:
        answers = complete_all(baton, prompts, COUNT)
        assert baton.metric("baton_prompt_tokens_total", role="decode") == len(prompts)
    assert [answer.tokens for answer in answers] == [tokens for tokens, _ in expected]
