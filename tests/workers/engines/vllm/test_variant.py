"""Options that change a checkpoint's pages change its fingerprint. These need no vLLM."""

from types import SimpleNamespace

import pytest

from workers.engines.vllm.variant import variant_identity

LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 4096}


def identity(rope=None, length=8192, load_format="auto", config_path=None, quantised=None, skipped=()):
    model = SimpleNamespace(
        model="/model",
        hf_config_path=config_path,
        hf_text_config=SimpleNamespace(rope_parameters=rope),
        max_model_len=length,
        quantization_config=quantised,
    )
    loading = SimpleNamespace(load_format=load_format)
    cache = SimpleNamespace(kv_cache_dtype_skip_layers=skipped)
    return variant_identity(SimpleNamespace(model_config=model, load_config=loading, cache_config=cache))


@pytest.mark.parametrize("rope", [LONGROPE, {"full_attention": LONGROPE, "sliding_attention": None}])
def test_longrope_has_other_pages_beyond_its_original_length(rope):
    assert identity(rope, 2048) == identity(rope, 4096) == {}
    assert identity(rope, 4097) == identity(rope, 8192) != {}


def test_dummy_weights_and_another_config_have_their_own_pages():
    others = [identity(load_format="dummy"), identity(config_path="/a"), identity(config_path="/b")]
    assert len({each["variant"] for each in others}) == 3


def test_each_way_to_quantise_has_its_own_pages():
    weights = [identity(quantised={"ignore": [name]}) for name in ("q_proj", "k_proj")]
    caches = [identity(skipped=layers) for layers in (["0"], ["1", "0"], ["0", "1"])]
    assert len({each["variant"] for each in weights + caches}) == 4


def test_options_that_keep_the_pages_keep_the_fingerprint():
    assert identity(LONGROPE | {"rope_type": "yarn"}, load_format="safetensors", config_path="/model") == {}
