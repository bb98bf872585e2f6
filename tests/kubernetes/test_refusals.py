"""The chart refuses a setting exactly where the server would, so a bad one never reaches a cluster."""

import pytest

from orchestrator.config.errors import ConfigError
from orchestrator.config.sources import config_from_args
from tests.kubernetes.chart import Refused, Release

MTP = {"method": "mtp", "num_speculative_tokens": 1}
EQUAL, UNEQUAL, ALONE = {"prefill": 2, "decode": 2}, {"prefill": 2, "decode": 4}, {"decode": 4}


def options(**given):
    return {"vllm_options": given}


def on_sglang(key="sglang_options", **given):
    return {"engine": "sglang", key: given}


@pytest.mark.parametrize(
    ("gpus", "settings", "cause"),
    [
        (EQUAL, {"index_dtype": "fp8"}, "is for the torch engine"),
        (EQUAL, {"index_dtype": "auto", "cache_tokens": None, "planner_gpus": 4}, None),
        (EQUAL, {"speculate": 4}, "vLLM takes speculative_config"),
        (EQUAL, {"speculate": 0}, None),
        ({"decode": 1}, {"engine": "torch", "speculate": 4, "deterministic": False}, "needs deterministic"),
        ({"decode": 1}, {"engine": "torch", "speculate": 4}, None),
        (EQUAL, {"planner_gpus": 3}, "one worker in each pool takes 4"),
        (EQUAL, {"cors_origins": "https://a.example, https://b.example/chat"}, "is not an origin"),
        (EQUAL, {"cors_origins": ["HTTP://localhost:3000/, *", "http://[::1]"]}, None),
        (EQUAL, {"revision": "../main"}, "revision"),
        (EQUAL, options(**{"enable-lora": True}), "enable_lora is refused"),
        (EQUAL, options(enable_lora=False, data_parallel_size=1, nnodes=None), None),
        (EQUAL, {"decode_vllm_options": {"data_parallel_size": 2}}, "must be 1"),
        (EQUAL, options(enable_sleep_mode=True), "it moves the memory"),
        (EQUAL, options(pipeline_parallel_size=2), "must be 1"),
        (ALONE, options(enable_sleep_mode=True, pipeline_parallel_size=2, tensor_parallel_size=2), None),
        (ALONE, options(pipeline_parallel_size=3), "3 tensor-parallel groups"),
        (EQUAL, {"decode_vllm_options": {"tensor_parallel_size": "2"}}, "give a whole number"),
        (EQUAL, options(distributed_executor_backend="ray"), "use uni or mp"),
        (EQUAL, options(speculative_config="mtp"), "give a JSON object"),
        (EQUAL, options(speculative_config=[1]), "give a JSON object"),
        (EQUAL, options(speculative_config='{"rejection-sample-method": "synthetic"}'), "would not give"),
        (EQUAL, options(spec_method="extract_hidden_states"), "a KV connector of its own"),
        (EQUAL, options(speculative_config=MTP, spec_tokens=2), "contradicts"),
        (EQUAL, options(speculative_config=MTP | {"draft_tensor_parallel_size": 1}, spec_tokens=1), None),
        (UNEQUAL, options(speculative_config=MTP | {"draft_tensor_parallel_size": 1}), "cut a drafter's"),
        (EQUAL, {"decode_vllm_options": {"speculative_config": MTP}}, "prefill computes that cache too"),
        (UNEQUAL, {"decode_vllm_options": {"spec_method": "ngram"}}, None),
        (EQUAL, on_sglang(tp=2, dp_size=1, enable_lora=False, speculative_algorithm="DSPARK"), None),
        (EQUAL, on_sglang(**{"--enable-hicache": True}), "enable_hierarchical_cache is refused"),
        (EQUAL, on_sglang(hicache_size=0), "hicache_size is refused"),
        (EQUAL, on_sglang(weight_cache_mode="daemon"), "weight_cache_mode cannot be daemon"),
        (EQUAL, on_sglang(pp=2), "pp_size must be 1"),
        (EQUAL, on_sglang(context_length=8), "Baton's setting max_length"),
        (EQUAL, on_sglang("decode_sglang_options", tp=4), "tp_size is 4"),
        (EQUAL, on_sglang("decode_sglang_options", page_size=64), "unset for prefill and 64 for decode"),
        (UNEQUAL, on_sglang(), "tp_size is 2 for prefill and 4 for decode"),
        (ALONE, on_sglang("decode_sglang_options", page_size=64), None),
        (EQUAL, {"sglang_options": {"tp": 2}}, "sglang_options is set, but"),
    ],
)
def test_the_chart_and_the_server_agree(gpus, settings, cause):
    settings = {"engine": "vllm", **settings}
    pools = {role: {"gpusPerWorker": count} for role, count in gpus.items()}
    values = {"prefill": {"replicas": 0}, **pools, "settings": settings}
    if cause is None:
        config_from_args(Release(values).settings)
        return
    with pytest.raises(Refused, match=cause):
        Release(values)
    sizes = {f"{role}_gpus_per_worker": count for role, count in gpus.items()}
    with pytest.raises(ConfigError, match=cause):
        config_from_args({"prefill": int("prefill" in gpus), **sizes, **settings})
