"""Both models under the scheduler: chunks, handoffs, prefix hits and preemption."""

import asyncio
from dataclasses import replace

import pytest

from tests.support import oracle
from tests.support.deepseek import VARIANTS, boundary_lengths, write_variant
from tests.support.engines import hand_off, random_tokens, request, running
from transfer.pages.layout import Role
from transfer.pages.prefix import Prefix
from workers.api.request import Sampling

QUICK = ["v4", "v4-odd-ratios", "v32"]
SEEDED = Sampling(temperature=0.9, seed=7, logprobs=3)


@pytest.fixture(scope="module", params=["v4", "v32"])
def model(request, tmp_path_factory):
    return write_variant(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return write_variant("v4", tmp_path_factory.mktemp("v4"))


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in VARIANTS]
)
async def test_handoffs_at_every_boundary_equal_transformers(variant, tmp_path):
    folder = write_variant(variant, tmp_path)
    requests = [request(random_tokens(length), 3) for length in boundary_lengths(folder)]
    settings = {"chunk_tokens": 64, "cache_tokens": 16384}
    async with running(folder, **settings) as source, running(folder, **settings) as sink:
        answers = await asyncio.gather(
            *(hand_off(source, sink, r) if len(r.prompt) > 1 else sink.generate(r) for r in requests)
        )
        assert sink.engine.stats().prompt_tokens == len(requests)
        source.assert_idle()
        sink.assert_idle()
    for asked, answer in zip(requests, answers, strict=True):
        oracle.assert_greedy(folder, asked.prompt, answer.tokens, answer.logprobs)


async def test_the_bits_are_those_of_one_quiet_worker(model):
    asked = request(random_tokens(250), 10, SEEDED)
    async with running(model, deterministic=True) as quiet:
        expected = await quiet.generate(asked)
        again = await quiet.generate(asked)
        assert again.cached_tokens >= 128
        assert again.bits == expected.bits

    async with running(model, deterministic=True, chunk_tokens=37) as busy:
        others = [request(random_tokens(length), 14) for length in (1, 9, 70)]
        assert (await busy.generate_all([*others, asked]))[-1].bits == expected.bits
        async with running(model, deterministic=True) as sink:
            assert (await hand_off(busy, sink, replace(asked, salt=b"moved"))).bits == expected.bits
        resumed = await busy.generate(replace(asked, generated=expected.tokens[:7], salt=b"resumed"))
        assert resumed.bits == expected.bits[7:]


async def test_preemption_keeps_the_bits(model):
    requests = [request(random_tokens(length), 50, SEEDED) for length in (100, 110)]
    async with running(model, deterministic=True) as roomy:
        expected = await roomy.generate_all(requests)
    async with running(model, deterministic=True, cache_tokens=272, chunk_tokens=64) as tight:
        answers = await tight.generate_all(requests)
        assert tight.engine.stats().preemptions > 0
        tight.assert_idle()
    assert [answer.bits for answer in answers] == [answer.bits for answer in expected]


@pytest.mark.parametrize("moved", [False, True], ids=["local", "handoff"])
async def test_the_next_turn_resumes_from_the_window_and_tails_of_the_last(v4, moved):
    first = request(random_tokens(250), 10)
    async with running(v4, deterministic=True) as source, running(v4, deterministic=True) as sink:

        def ask(asked):
            return hand_off(source, sink, asked) if moved else sink.generate(asked)

        prompt = [*first.prompt, *(await ask(first)).tokens, *random_tokens(30)]
        # The answer crossed a resume point on the sink; the source never saw it.
        assert sink.engine.uncached(request(prompt)) == len(prompt) - 1 - 256
        warm = await ask(request(prompt, 3))
        assert warm.cached_tokens == (128 if moved else 256)
        # A chat format may rewrite the answer, as when it drops reasoning.
        assert (await ask(request([*first.prompt, *random_tokens(31)], 1))).cached_tokens == 128
        cold = await ask(request(prompt, 3, salt=b"cold"))
    assert cold.cached_tokens == 0
    assert warm.bits == cold.bits
    oracle.assert_greedy(v4, prompt, warm.tokens, warm.logprobs)


async def test_pages_that_slid_out_are_freed(v4):
    prompt = random_tokens(1100)
    async with running(v4, cache_tokens=1280, max_sequences=1, chunk_tokens=128) as driver:
        engine = driver.engine
        tables, _ = await driver.prefill(Prefix(prompt, b""))
        for plane in engine.layout.planes:
            if plane.slides:
                assert engine.pins[plane.name].size < len(prompt) // plane.page_tokens
        # Those before the last resume point, 1024, and the last 15 tokens.
        assert sorted(tables["window"]) == [63, 67, 68]
        assert sorted(tables["heavy_tail"]) == [64, 65, 66, 67, 68]


async def test_damage_to_each_plane_changes_the_logprobs(model):
    # The tails are part full, and the answer completes a group of each ratio.
    asked = request(random_tokens(251), 8)
    async with running(model, deterministic=True) as source, running(model, deterministic=True) as sink:
        whole = await hand_off(source, sink, asked)
        oracle.assert_greedy(model, asked.prompt, whole.tokens, whole.logprobs)
        for plane in sink.engine.layout.planes:

            def zero(name, data, damaged=plane.name):
                return bytes(len(data)) if name == damaged else data

            answer = await hand_off(source, sink, replace(asked, salt=plane.name.encode()), zero)
            assert answer.logprobs != pytest.approx(whole.logprobs, abs=1e-3), plane.name


async def test_the_dtype_of_index_k_is_in_the_fingerprint_and_survives_a_handoff(model):
    asked, prints, sizes = request(random_tokens(150), 3), [], []
    for index_dtype in ("auto", "bfloat16", "fp8"):
        settings = {"index_dtype": index_dtype, "deterministic": True}
        async with running(model, **settings) as source, running(model, **settings) as sink:
            assert (await hand_off(source, sink, asked)).bits == (await source.generate(asked)).bits
        (plane,) = (plane for plane in sink.engine.layout.planes if plane.role is Role.INDEX_K)
        prints.append(sink.engine.layout.fingerprint()["index_k.format"].split("[")[0])
        sizes.append(plane.page_bytes)
    assert prints == ["float32", "bfloat16", "float8_e4m3fn+scale"]
    assert [64 * size // sizes[0] for size in sizes] == [16 * 4, 16 * 2, 16 + 4]
