"""The engine's answers equal those of transformers."""

import pytest
from safetensors.torch import load_file, save_file

from tests.support import oracle
from tests.support.engines import hand_off, random_tokens, request, running
from tests.support.tiny_llama import GRANITE, GRANITE_4, write_tiny_llama
from workers.engines.torch.layers import attention

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": {},
    "tied and sharded": {"tie_word_embeddings": True, "shards": 3},
    "biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "head_dim": 24},
    "qwen2": {"model_type": "qwen2", "num_key_value_heads": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "granite": GRANITE,
    "granite 4": GRANITE_4,
    "llama3 rope": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "yarn rope": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
        }
    },
}
# Both sides of a page (16), a tile of queries (64), a chunk (80) and a block of keys (128).
LENGTHS = [1, 2, 15, 16, 17, 63, 64, 65, 79, 80, 81, 127, 128, 129, 300]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def check(model, requests, answers):
    for asked, answer in zip(requests, answers, strict=True):
        assert len(answer.tokens) == asked.max_tokens
        oracle.assert_greedy(model, asked.prompt, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("variant", VARIANTS)
async def test_architectures(tmp_path, variant, with_and_without_kernels):
    model = write_tiny_llama(tmp_path, **VARIANTS[variant])
    requests = [request(random_tokens(length)) for length in (3, 40, 150)]
    async with running(model) as driver:
        check(model, requests, await driver.generate_all(requests))


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("page_tokens", [16, 5])
async def test_lengths_around_boundaries(model, deterministic, page_tokens, with_and_without_kernels):
    requests = [request(random_tokens(length)) for length in LENGTHS]
    async with running(
        model, chunk_tokens=80, deterministic=deterministic, page_tokens=page_tokens
    ) as driver:
        # Whatever other sequences left behind must not matter.
        driver.engine.store.segments["kv"][0].fill_(255)
        check(model, requests, await driver.generate_all(requests))
        driver.assert_idle()


async def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    model = write_tiny_llama(tmp_path, max_position_embeddings=64, rope_scaling=rope)
    requests = [request(random_tokens(110))]
    async with running(model) as driver:
        assert driver.engine.max_length == 128
        check(model, requests, await driver.generate_all(requests))


async def test_preemption(model):
    requests = [request(random_tokens(20, seed), 60) for seed in range(6)]
    async with running(model, cache_tokens=160) as driver:
        check(model, requests, await driver.generate_all(requests))
        assert driver.engine.stats().preemptions > 0
        driver.assert_idle()


async def test_the_next_turn_hits_the_prompt_and_the_answer(model):
    async with running(model) as driver:
        first = request(random_tokens(40), 30)
        history = [*first.prompt, *(await driver.generate(first)).tokens, 5, 6]
        requests = [request(history), request(history, salt=b"another user")]
        answers = await driver.generate_all(requests)
        check(model, requests, answers)
        assert [answer.cached_tokens for answer in answers] == [64, 0]
        assert driver.engine.stats().prompt_tokens == 40 + 8 + 72


async def test_a_sink_computes_only_the_last_token(model):
    requests = [request(random_tokens(length)) for length in LENGTHS]
    async with running(model, chunk_tokens=80) as source, running(model) as sink:
        check(model, requests, [await hand_off(source, sink, asked) for asked in requests])
        assert sink.engine.stats().prompt_tokens == len(requests)
        source.assert_idle()
        sink.assert_idle()


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_narrow_dtypes_come_close(model, dtype, deterministic, with_and_without_kernels):
    requests = [request(random_tokens(length)) for length in (5, 20, 150)]
    async with running(model, dtype=dtype, deterministic=deterministic) as driver:
        for asked, answer in zip(requests, await driver.generate_all(requests), strict=True):
            expected = oracle.distributions(model, asked.prompt, answer.tokens)[range(8), answer.tokens]
            assert answer.logprobs == pytest.approx(expected.tolist(), abs=0.25)


@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.full),
    ],
)
async def test_real_models(model):
    asked = request(random_tokens(19, vocabulary=49152), 4)
    async with running(model, cache_tokens=64) as driver:
        answer = await driver.generate(asked)
    tokens, logprobs = oracle.greedy(model, asked.prompt, 4)
    oracle.load.cache_clear()
    assert answer.tokens == tokens
    assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


async def test_a_tied_matrix_may_be_saved_under_the_heads_name(tmp_path):
    usual, other = (write_tiny_llama(tmp_path / name, tie_word_embeddings=True) for name in "ab")
    tensors = load_file(usual / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, other / "model.safetensors")
    requests = [request(random_tokens(20))]
    async with running(other) as driver:
        check(usual, requests, await driver.generate_all(requests))


async def test_torch_copies_out_a_bounded_number_of_tokens_at_a_time(model, monkeypatch, without_kernels):
    sizes, gather = [], attention._Group.gather
    monkeypatch.setattr(attention, "_GROUP_TOKENS", 256)
    monkeypatch.setattr(
        attention._Group, "gather", lambda group, pool: sizes.append(group.count) or gather(group, pool)
    )
    requests = [request(random_tokens(100)) for _ in range(7)]
    async with running(model, dtype="bfloat16", deterministic=True) as driver:
        alone = await driver.generate(request(random_tokens(100)))
        assert [answer.bits for answer in await driver.generate_all(requests)] == [alone.bits] * 7
    assert max(sizes) == 2
