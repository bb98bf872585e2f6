import json

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
from tests.support.deepseek import write_variant
from tests.support.engines import hand_off, random_tokens, request, running

FLASH = {
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8"},
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "head_dim": 512,
    "index_head_dim": 128,
    "sliding_window": 128,
}
V32 = {
    "model_type": "deepseek_v32",
    "num_hidden_layers": 61,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
}
LLAMA = {
    "model_type": "llama",
    "dtype": "float16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def run(*args):
    return CliRunner().invoke(app, ["layout", *map(str, args)])


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (FLASH, "", "6,880 bytes a token (1,344 of them index-K) plus 11.7 MB a sequence\n"),
        (FLASH, "", "multiples of 128 tokens"),
        (FLASH, "--index-dtype fp8", "6,229 bytes a token (693 of them index-K)"),
        (FLASH, "--dtype float32 --index-dtype bfloat16", "12,416 bytes a token (1,344 of"),
        (V32, "", "85,888 bytes a token (15,616 of them index-K)\n"),
        (V32, "--prompt-tokens 16001 --link-gbps 8", "1,374.2 MB, 1,374.21 ms at 8 Gbit/s"),
        (V32, "--prompt-tokens 16001 --decode-gpus-per-worker 4", "prompt: 5,496.8 MB"),
        (LLAMA, "--prompt-tokens 1025 --decode-gpus-per-worker 8", "prompt: 134.2 MB"),
        (LLAMA, "--prompt-tokens 1025 --decode-gpus-per-worker 16", "prompt: 268.4 MB"),
        (V32, "--prompt-tokens 1", "0.00 ms"),
        (LLAMA, "", "131,072 bytes a token\n"),
    ],
)
def test_sizes_from_the_config_alone(config, options, expected, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for model in (tmp_path, tmp_path / "config.json"):
        assert expected in run(model, *options.split()).stdout


async def test_the_handoff_bytes_are_those_that_an_engine_moves(tmp_path):
    folder, moved = write_variant("v4", tmp_path), {}
    async with running(folder) as source, running(folder) as sink:
        await hand_off(source, sink, request(random_tokens(150), 1), moved.setdefault)
    rows = [line.split() for line in run(folder, "--prompt-tokens", 150).stdout.splitlines()[1:8]]
    assert {row[0]: row[-1] for row in rows} == {name: f"{len(data):,}" for name, data in moved.items()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "mamba"}', "'mamba' is not one of"),
        ('{"model_type": "llama"}', "lacks"),
        ('{"model_type": "deepseek_v4", "head_dim": "wide"}', "head_dim must be a whole number"),
        ('{"model_type": "deepseek_v4", "compress_ratios": [4]}', "each of its 43 layers"),
        ('{"model_type": "deepseek_v4", "layer_types": 4}', "layer_types"),
        ('{"model_type": "deepseek_v4", "compress_rates": 4}', "wrong kind"),
        ("[]", "JSON object"),
        ("{", "line 1"),
    ],
)
def test_a_bad_config_gets_one_line(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    result = run(tmp_path / "config.json")
    assert result.exit_code == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
