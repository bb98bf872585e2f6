"""The models alone: the logits of every position, with NaN in every page that is not a sequence's own."""

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

from tests.support import oracle
from tests.support.deepseek import SPARSE, VARIANTS, write_variant
from tests.support.engines import random_tokens
from tests.support.stepper import Stepper

RAGGED = (1, 1, 2, 7, 16, 65, 130)


def expected(folder, tokens):
    return oracle.distributions(folder, tokens[:1], [*tokens[1:], 0])


def assert_same_bits(stepper, sequences):
    """Whole and alone, then in ragged chunks side by side. Returns the logits."""
    alone = [stepper.logits([tokens])[0] for tokens in sequences]
    for one, other in zip(alone, stepper.logits(sequences, RAGGED), strict=True):
        assert one.isfinite().all()
        assert torch.equal(one, other)
    return alone


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_position_equals_transformers_however_it_is_batched(
    variant, tmp_path, with_and_without_kernels
):
    folder = write_variant(variant, tmp_path)
    sequences = [random_tokens(length) for length in (400, 140, 37, 1)]
    logits = assert_same_bits(Stepper(folder, deterministic=True), sequences)
    for tokens, ours in zip(sequences, logits, strict=True):
        torch.testing.assert_close(ours.log_softmax(1), expected(folder, tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("variant", "length"), [("v4-odd-ratios", 900), ("v32-ties", 600)])
def test_a_search_over_several_blocks_of_keys_equals_transformers(
    variant, length, tmp_path, with_and_without_kernels
):
    folder = write_variant(variant, tmp_path)
    sequences = [random_tokens(70), random_tokens(length)]
    logits = Stepper(folder, page_tokens=7).logits(sequences, (33, 256))[1]
    torch.testing.assert_close(logits.log_softmax(1), expected(folder, sequences[1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", ["v4-odd-ratios", "v32-ties"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_models_stay_close_and_keep_their_bits(variant, dtype, tmp_path):
    # With a top-k that takes every token, no choice can flip and move a row far.
    folder = write_variant(variant, tmp_path, index_topk=100)
    tokens = random_tokens(100)
    logits = assert_same_bits(Stepper(folder, dtype, deterministic=True), [tokens, tokens[:20]])[0]
    errors = (logits.log_softmax(1) - expected(folder, tokens)).abs()
    assert 0 < errors.median() < 4 * torch.finfo(dtype).eps


def to_fp8(keys):
    scales = keys.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (keys / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize(
    ("variant", "one_layer"), [("v4", {"layer_types": [SPARSE]}), ("v32", {"num_hidden_layers": 1})]
)
@pytest.mark.parametrize(
    ("index_dtype", "rounded"), [("bfloat16", lambda k: k.bfloat16().float()), ("fp8", to_fp8)]
)
def test_narrow_index_keys_equal_transformers_rounded_alike(
    variant, one_layer, index_dtype, rounded, tmp_path
):
    folder, tokens = write_variant(variant, tmp_path, **one_layer), random_tokens(400)
    stepper = Stepper(folder, deterministic=True, index_dtype=index_dtype)
    ours = assert_same_bits(stepper, [tokens, tokens[:20]])[0].log_softmax(1)

    def rows_that_differ():
        return int(((ours - expected(folder, tokens)).abs().amax(1) > 1e-3).sum())

    unrounded = rows_that_differ()
    score, prepare = v4.DeepseekV4IndexerScorer.forward, v32.prepare_indexer_keys
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(v4.DeepseekV4IndexerScorer, "forward", lambda m, q, k, x: score(m, q, rounded(k), x))
        patch.setattr(v32, "prepare_indexer_keys", lambda k, *args, **kw: prepare(rounded(k), *args, **kw))
        # A value midway between two roundings may go either way, and tip a few choices.
        assert rows_that_differ() < unrounded / 3


@pytest.mark.parametrize("variant", ["v4-odd-ratios", "v32-grouped"])
def test_odd_sizes_and_threads_keep_the_bits(variant, tmp_path):
    odd = {"hidden_size": 50, "q_lora_rank": 21, "moe_intermediate_size": 19, "index_head_dim": 11}
    stepper = Stepper(write_variant(variant, tmp_path, **odd), deterministic=True, index_dtype="fp8")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_same_bits(stepper, [random_tokens(80), random_tokens(3)])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("variant", VARIANTS)
def test_cuda_agrees_with_the_cpu_and_keeps_its_bits(variant, tmp_path):
    folder = write_variant(variant, tmp_path)
    sequences = [random_tokens(length) for length in (400, 140, 37, 1)]
    logits = assert_same_bits(Stepper(folder, device="cuda", deterministic=True), sequences)
    torch.testing.assert_close(logits, Stepper(folder).logits(sequences), atol=1e-3, rtol=0)
    assert_same_bits(
        Stepper(folder, torch.bfloat16, "cuda", deterministic=True, index_dtype="fp8"), sequences
    )
