"""With no prefill pool, vLLM runs what a handoff could not carry. transformers is the oracle."""

import asyncio
from dataclasses import replace

import pytest
import torch

from tests.support.engines import random_tokens, request
from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import BLOCK, V2_RUNNER, needs_vllm, worker_config, worker_process
from workers.api.vllm_options import UnsupportedError
from workers.checkpoint.files import locate
from workers.engines.vllm.start import configure

pytestmark = [needs_vllm, pytest.mark.full]


def aggregated(model, **options):
    config = worker_config("decode", model, options)
    return replace(config, engine=replace(config.engine, disaggregated=False))


def assert_greedy(model, asked, answer, tolerance):
    from transformers import AutoModelForCausalLM

    given, loaded = [*asked.prompt, *asked.generated], AutoModelForCausalLM.from_pretrained(model)
    with torch.inference_mode():
        logits = loaded(torch.tensor([given + answer.tokens]), use_cache=False).logits[0, len(given) - 1 : -1]
    logprobs = logits.log_softmax(-1)
    assert len(answer.tokens) == asked.max_tokens - len(asked.generated)
    for expected in (logprobs.amax(-1), logprobs[range(len(logprobs)), answer.tokens]):
        assert answer.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


async def assert_serves(remote, model, tolerance):
    """Returns how much of a repeated prompt is cached."""
    asked = [request(random_tokens(length), 6) for length in (5, 40, 150)]
    answers = await asyncio.gather(*map(remote.ask, asked))
    # As after a move: the source is not asked, and the tokens are computed again.
    moved = replace(asked[2], generated=answers[2].tokens[:3], moved=True)
    rest = await remote.ask(moved, remote)
    for one, answer in zip([*asked, moved], [*answers, rest], strict=True):
        assert_greedy(model, one, answer, tolerance)
    assert await remote.metric("baton_handoffs_total") == 0
    assert (await remote.client.status()).healthy
    await remote.idle()
    return rest.cached_tokens


async def test_pipeline_parallelism_with_the_prefix_cache_asked_for(tmp_path):
    model = write_tiny_llama(tmp_path, architectures=["LlamaForCausalLM"], head_dim=32)
    config = aggregated(model, pipeline_parallel_size=2, enable_prefix_caching=True)
    async with worker_process(config, V2_RUNNER) as ready:
        assert await assert_serves(await ready(), model, 1e-3) == 4 * BLOCK


async def test_a_model_with_recurrent_state_has_no_prefix_cache_by_default(tmp_path):
    from transformers import Lfm2Config, Lfm2ForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
    sizes |= {"conv_dim": 64, "block_dim": 64}
    config = Lfm2Config(**sizes, **heads, layer_types=["conv", "full_attention"], initializer_range=0.2)
    Lfm2ForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="recurrent state; serve it with --prefill 0"):
        configure(worker_config("decode", tmp_path).engine, locate(str(tmp_path), weights=True))
    async with worker_process(aggregated(tmp_path)) as ready:
        # On a CPU, vLLM alone is up to 0.34 from transformers here. A wrong token is about 5 away.
        assert await assert_serves(await ready(), tmp_path, 1.0) == 0
