"""Folders as transformers saves them, and configs as DeepSeek spells them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import oracle
from tests.support.deepseek import HEAVY, SPARSE, WINDOW, read_config, write_variant
from tests.support.engines import random_tokens, request, running
from workers.api.config import EngineConfig
from workers.checkpoint.files import CheckpointError
from workers.engines.torch.engine import TorchEngine

YARN = {
    "type": "yarn",
    "factor": 16,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
}


async def assert_equals_transformers(folder):
    prompt = random_tokens(140)
    async with running(folder) as driver:
        answer = await driver.generate(request(prompt, 3))
    oracle.assert_greedy(folder, prompt, answer.tokens, answer.logprobs)


def edit_config(folder, *without, **changes):
    config = {key: value for key, value in read_config(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("variant", "changes", "dtype", "saving"),
    [
        ("v4", {"mlp_bias": True}, torch.float32, {}),
        ("v4", {"mlp_bias": True}, torch.bfloat16, {"save_original_format": False}),
        ("v4-reordered", {}, torch.bfloat16, {"max_shard_size": "100KB"}),
        ("v32", {"attention_bias": True}, torch.float16, {"max_shard_size": "100KB"}),
        ("v32", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, torch.float32, {}),
        ("v32-grouped", {}, torch.bfloat16, {"save_original_format": False}),
    ],
)
async def test_what_save_pretrained_writes(variant, changes, dtype, saving, tmp_path):
    config = AutoConfig.from_pretrained(write_variant(variant, tmp_path / "tiny", **changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts)
        else:
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
    model.save_pretrained(tmp_path / "saved", **saving)
    await assert_equals_transformers(tmp_path / "saved")


async def test_v4_as_deepseek_spells_it(tmp_path):
    write_variant(
        "v4", tmp_path, layer_types=[WINDOW, HEAVY, SPARSE], mlp_layer_types=["hash_moe"] * 2 + ["moe"]
    )
    modern = ["layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"]
    older = {"compress_ratios": [0, 128, 4, 0], "num_hash_layers": 2, "qk_rope_head_dim": 16}
    edit_config(tmp_path, *modern, **older, rope_theta=5000, compress_rope_theta=40000, rope_scaling=YARN)
    weights = {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        weights[name.replace("attn.norm.", "attn.kv_norm.")] = tensor.clone()
    save_file(weights, tmp_path / "model.safetensors")
    await assert_equals_transformers(tmp_path)


async def test_v32_as_deepseek_spells_it(tmp_path):
    scaling = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    await assert_equals_transformers(write_variant("v32", tmp_path, rope_theta=5000, rope_scaling=scaling))


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("v4", {"quantization_config": {"quant_method": "fp8"}}, "quantised; use --engine vllm"),
        ("v4", {"scoring_func": "tanh"}, "'tanh'; use --engine vllm"),
        ("v4", {"layer_types": [WINDOW, "full_attention", HEAVY, SPARSE]}, "one of the layer_types"),
        ("v4", {"layer_types": [SPARSE] * 4}, "lacks layers.0.attn.indexer"),
        ("v4", {"mlp_layer_types": ["moe"]}, "mlp_layer_types"),
        ("v4", {"sliding_window": 0}, "sliding_window must be a whole number"),
        ("v4", {"compress_rates": {SPARSE: "4"}}, "compress_rates.compressed_sparse_attention must be"),
        ("v4", {"compress_rates": {SPARSE: 4, HEAVY: 64}}, r"compressor.ape has the shape \[128, 32\]"),
        ("v4", {"index_n_heads": 8}, r"indexer.wq_b.weight has the shape \[256, 32\]"),
        ("v32", {"index_n_heads": 8}, r"indexer.wq_b.weight has the shape \[256, 32\]"),
        ("v32", {"index_topk": 2.5}, "index_topk must be a whole number"),
        ("v32", {"num_hidden_layers": 4}, "lacks layers.3."),
    ],
)
def test_a_config_that_cannot_run_is_refused_at_the_start(variant, changes, message, tmp_path):
    edit_config(write_variant(variant, tmp_path), **changes)
    with pytest.raises(CheckpointError, match=message):
        TorchEngine(EngineConfig(str(tmp_path), cache_tokens=256))
