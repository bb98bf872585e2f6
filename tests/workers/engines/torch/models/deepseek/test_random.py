"""Seeded random configs, down to sizes of 1, through chunks, hits and a handoff."""

import asyncio
import random

import pytest

from tests.support import oracle
from tests.support.deepseek import HEAVY, SPARSE, WINDOW
from tests.support.engines import hand_off, random_tokens, request, running
from workers.checkpoint.tiny_model import write_tiny_model


def random_model(rng, folder):
    pick = rng.choice
    shared = {
        "num_attention_heads": pick([2, 4, 6]),
        "index_topk": pick([1, 2, 9, 64, 65]),
        "index_n_heads": pick([1, 3, 16]),
        "num_experts_per_tok": pick([1, 2, 4]),
    }
    if rng.random() < 0.3:
        own = {
            "num_hidden_layers": 2,
            "first_k_dense_replace": pick([0, 2]),
            "n_shared_experts": pick([0, 1]),
        }
        return write_tiny_model("v32", folder, **shared, **own)
    own = {
        "layer_types": rng.choices([WINDOW, SPARSE, HEAVY], k=pick([1, 2, 3])),
        "compress_rates": {SPARSE: pick([1, 2, 4, 5]), HEAVY: pick([1, 3, 8, 24])},
        "sliding_window": pick([1, 2, 16, 64, 65]),
        "hc_mult": pick([1, 2, 4]),
        "hc_sinkhorn_iters": pick([1, 3]),
    }
    return write_tiny_model("v4", folder, **shared, **own)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(30))
async def test_a_random_config_equals_transformers_and_keeps_its_bits(seed, tmp_path):
    rng = random.Random(seed)
    folder, text = random_model(rng, tmp_path), random_tokens(200, seed)
    requests = [request(text[: rng.randrange(2, 200)], 6) for _ in range(4)]
    settings = {"deterministic": True, "page_tokens": rng.choice([1, 4, 7, 16])}
    async with (
        running(folder, chunk_tokens=rng.choice([13, 64]), **settings) as source,
        running(folder, **settings) as sink,
    ):
        moved = await asyncio.gather(*(hand_off(source, sink, asked) for asked in requests))
        local = await source.generate_all(requests)
    for asked, one, other in zip(requests, moved, local, strict=True):
        assert one.bits == other.bits
        oracle.assert_greedy(folder, asked.prompt, one.tokens, one.logprobs)
