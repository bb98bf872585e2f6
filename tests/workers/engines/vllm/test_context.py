"""vLLM takes `max_position_embeddings` as the context, even where YaRN extends it."""

import pytest

from tests.support import oracle
from tests.support.engines import random_tokens, request
from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import needs_vllm, worker_config, worker_process

pytestmark = [needs_vllm, pytest.mark.full, pytest.mark.timeout(600)]


async def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    model = write_tiny_llama(
        tmp_path,
        architectures=["LlamaForCausalLM"],
        head_dim=32,
        max_position_embeddings=64,
        rope_scaling=rope,
    )
    asked = request(random_tokens(110))
    async with worker_process(worker_config("decode", model)) as ready:
        worker = await ready()
        assert (await worker.client.status()).max_length == 128
        answer = await worker.ask(asked)
    oracle.assert_greedy(model, asked.prompt, answer.tokens, answer.logprobs)
