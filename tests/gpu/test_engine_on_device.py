"""The engine on each device: right answers, and in deterministic mode the same bits on every path."""

import asyncio
from dataclasses import replace

import pytest
import torch

from tests.support.engines import hand_off, random_tokens, request, running
from tests.support.tiny_llama import write_tiny_llama
from workers.api.request import Sampling
from workers.engines.torch.runner import ChunkInput

SAMPLINGS = [
    Sampling(temperature=0, logprobs=3),
    Sampling(seed=1, top_p=0.9, frequency_penalty=0.5, logprobs=0),
    Sampling(seed=2, temperature=1.5, top_k=20, repetition_penalty=1.3, logit_bias={7: 2.0}, logprobs=5),
]
WIDE = {"hidden_size": 512, "intermediate_size": 1100, "head_dim": 64}


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param in ("v4", "v32"):
        pytest.importorskip("tokenizers")
        from workers.checkpoint.tiny_model import write_tiny_model

        return write_tiny_model(request.param, folder)
    if request.param == "16-bit qwen2":  # In float32 on x86, its weights take another kernel.
        return write_tiny_llama(folder, model_type="qwen2", tokenizer=False, saved_as=torch.bfloat16, **WIDE)
    return write_tiny_llama(folder, model_type=request.param, tokenizer=False)


def cases(*pairs):
    return pytest.mark.parametrize(("model", "dtype"), pairs, indirect=["model"])


@cases(
    ("llama", "float32"),
    ("16-bit qwen2", "float32"),
    ("qwen3", "bfloat16"),
    ("v4", "float32"),
    pytest.param("v32", "float32", marks=pytest.mark.full),
    pytest.param("v4", "bfloat16", marks=pytest.mark.full),
)
def test_deterministic_bits_survive_every_path(model, dtype, device):
    def engine(**settings):
        return running(model, dtype=dtype, device=device, deterministic=True, **settings)

    async def bits(answers):
        return [answer.bits for answer in await asyncio.gather(*answers)]

    async def check():
        lengths = (1, 14, 30, 121, 125, 126, 250)
        asked = [request(random_tokens(n), 8, SAMPLINGS[i % 3]) for i, n in enumerate(lengths)]
        async with engine() as quiet:
            answers = [await quiet.generate(one) for one in asked]
            expected = [answer.bits for answer in answers]
            hits = await quiet.generate_all(asked)
            assert [hit.bits for hit in hits] == expected and hits[-1].cached_tokens
        async with engine(chunk_tokens=37) as source, engine(chunk_tokens=21) as sink:
            assert await bits(hand_off(source, sink, one) for one in asked) == expected
            pairs = zip(asked, answers, strict=True)
            resumed = [replace(one, generated=answer.tokens[:5], salt=b"cold") for one, answer in pairs]
            assert await bits(map(sink.generate, resumed)) == [answer[5:] for answer in expected]

    asyncio.run(check())


@pytest.mark.full
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_deterministic_bits_survive_another_thread_count(tmp_path, saved_as):
    model = write_tiny_llama(tmp_path, tokenizer=False, saved_as=saved_as, **WIDE)

    async def bits(threads):
        async with running(model, threads=threads) as driver:
            asked = [
                request(random_tokens(n), 3, sampling)
                for n, sampling in zip((1, 40, 200), SAMPLINGS, strict=True)
            ]
            return [answer.bits for answer in await driver.generate_all(asked)]

    assert asyncio.run(bits(3)) == asyncio.run(bits(1))


@cases(("llama", "float32"), pytest.param("v4", "float32", marks=pytest.mark.full))
def test_deterministic_bits_survive_preemption(model, dtype, device):
    async def answers(cache_tokens):
        async with running(
            model, dtype=dtype, device=device, deterministic=True, cache_tokens=cache_tokens
        ) as driver:
            asked = [request(random_tokens(100 + i), 90, SAMPLINGS[i]) for i in range(3)]
            return [a.bits for a in await driver.generate_all(asked)], driver.engine.stats().preemptions

    (roomy, none), (tight, some) = asyncio.run(answers(4096)), asyncio.run(answers(384))
    assert roomy == tight and some > none == 0


@cases(("llama", "bfloat16"), ("v4", "bfloat16"), ("v32", "bfloat16"))
def test_a_step_leaves_reserved_pages_alone(model, dtype, device):
    async def check():
        async with running(model, dtype=dtype, device=device) as driver:
            store = driver.engine.store
            # A NaN whose bits do not survive a conversion, so that even a rewrite with equal values shows.
            for (pool,) in store.segments.values():
                pool.view(torch.int16).fill_(0x7F81)
            reservation = await driver.engine.reserve(request(random_tokens(140)))
            assert None not in (await driver.generate(request(random_tokens(20), 2))).tokens
            store.fence()()
            for name, table in reservation.empty.items():
                assert set(store.gather(name, list(table.values()))) == {0x7F, 0x81}

    asyncio.run(check())


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [True, False])
@cases(("llama", "float32"), ("qwen3", "float32"), ("v4", "float32"), ("v32", "float32"))
def test_cuda_agrees_with_the_cpu(model, dtype, deterministic):
    async def answers(device):
        async with running(model, dtype=dtype, device=device, deterministic=deterministic) as driver:
            return await driver.generate_all([request(random_tokens(n)) for n in (1, 16, 17, 129, 300)])

    for ours, reference in zip(asyncio.run(answers("cuda")), asyncio.run(answers("cpu")), strict=True):
        assert ours.tokens == reference.tokens
        assert ours.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


@pytest.mark.gpu
@cases(("llama", "bfloat16"))
def test_a_forward_pass_does_not_wait_for_the_device(model, dtype):
    async def check():
        async with running(model, dtype=dtype, device="cuda") as driver:
            torch.cuda.set_sync_debug_mode("error")
            try:
                driver.engine.runner.step(
                    [ChunkInput([5], 0, {"kv": {0: 0}}), ChunkInput([5, 6], 0, {"kv": {0: 1}})]
                )
            finally:
                torch.cuda.set_sync_debug_mode("default")

    asyncio.run(check())
