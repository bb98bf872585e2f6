"""Settings for vLLM, checked before anything starts. These need no vLLM."""

import pytest

from orchestrator.cluster.application import deployment
from orchestrator.cluster.replicas import WorkerReplica
from orchestrator.cluster.resources import with_gpu_share, worker_gpus
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from orchestrator.config.sources import load_config
from tests.support.paths import ROOT
from workers.api.vllm_options import version_warning, with_speculation

FLASH = ROOT / "configs" / "v4-flash-4p4d.yaml"


def options(config, role):
    return config.worker(role, host="127.0.0.1", threads=1).engine.vllm_options


def test_a_pools_options_override_the_common_ones_and_batons_own():
    flags = {
        "engine": "vllm",
        "max_sequences": "64",
        "chunk_tokens": "512",
        "vllm_options": '{"max-num-batched-tokens": 1024, "seed": null}',
    }
    config = load_config(flags, {"BATON_DECODE_VLLM_OPTIONS": '{"max_num_seqs": 8}'})
    # As the config reaches the process that deploys it.
    config = Config.model_validate_json(config.model_dump_json(exclude_unset=True))
    assert options(config, "prefill") == {"max_num_seqs": 64, "max_num_batched_tokens": 1024}
    assert options(config, "decode") == {"max_num_seqs": 8, "max_num_batched_tokens": 1024}
    assert options(load_config({"engine": "vllm"}, {}), "decode") == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"prefill_vllm_options": {"tensor_parallel_size": 4}, "deterministic": True},
            "unequal tensor_parallel_size.*drop deterministic",
        ),
        (
            {
                "decode_gpus_per_worker": 2,
                "vllm_options": {"speculative_config": {"method": "mtp", "draft_tensor_parallel_size": 1}},
            },
            "draft_tensor_parallel_size is 1 in the decode pool",
        ),
        (
            {"decode_vllm_options": {"speculative_config": {"method": "mtp"}}},
            "none for prefill and mtp for decode.*both pools",
        ),
        ({"vllm_options": {"spec-model": "a"}, "decode_vllm_options": {"spec_model": "b"}}, "a for prefill"),
        ({"vllm_options": {"spec-method": "ngram", "speculative_config": {"method": "mtp"}}}, "contradicts"),
        ({"vllm_options": {"speculative_config": "mtp"}}, "give a JSON object"),
        ({"vllm_options": {"speculative_config": {"rejection-sample-method": "fly"}}}, "would not give"),
        ({"vllm_options": {"spec_method": "extract_hidden_states"}}, "connector of its own"),
        ({"vllm_options": {"pipeline_parallel_size": 2}}, "pipeline_parallel_size must be 1"),
        (
            {"vllm_options": {"kv_transfer_config": {"kv_connector": "NixlConnector"}}},
            "Baton is the KV connector",
        ),
        ({"vllm_options": {"enable_lora": True}}, "enable_lora"),
        ({"vllm_options": {"distributed_executor_backend": "ray"}}, "use uni or mp"),
        ({"vllm_options": {"tensor_parallel_size": "two"}}, "whole number"),
        ({"vllm_options": {"tensor_parallel_size": 2}, "gpus_per_worker": 0.5}, "remove gpus_per_worker"),
        ({"vllm_options": "--enforce-eager"}, "--vllm-options is '--enforce-eager'"),
        ({"cache_tokens": 100}, "kv_cache_memory_bytes"),
        ({"index_dtype": "fp8"}, "index_dtype is for the torch engine"),
        ({"engine": "torch", "vllm_options": {"seed": 1}}, "use --engine vllm"),
    ],
)
def test_what_the_handoff_cannot_carry_is_refused_by_name(flags, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"engine": "vllm"} | flags, {})


@pytest.mark.parametrize(
    "given",
    [
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"speculative-config": '{"method": "ngram", "num-speculative-tokens": 3}'},
        {"spec-method": "ngram", "spec-tokens": 3},
    ],
)
def test_speculation_is_taken_in_each_of_vllms_spellings_and_n_grams_need_only_the_decode_pool(given):
    config = load_config({"engine": "vllm", "decode_vllm_options": given}, {})
    expected = {"method": "ngram", "num_speculative_tokens": 3}
    assert with_speculation(options(config, "decode")) == {"speculative_config": expected}


@pytest.mark.parametrize(
    "option",
    [
        {"pipeline_parallel_size": 2},
        {"decode_context_parallel_size": 2},
        {"kv_sharing_fast_prefill": True},
        {"enable_sleep_mode": True},
        {"swa_bounded_replay": True},
    ],
)
def test_what_only_a_handoff_cannot_carry_is_taken_without_a_prefill_pool(option):
    flags = {"engine": "vllm", "vllm_options": option}
    with pytest.raises(ConfigError, match=f"{next(iter(option))} .* or serve with --prefill 0"):
        load_config(flags, {})
    engine = load_config(flags | {"prefill": 0}, {}).worker("decode", host="127.0.0.1", threads=1).engine
    assert (engine.vllm_options, engine.disaggregated) == (option, False)


def test_a_pipelines_stages_share_a_workers_gpus():
    def load(gpus, **more):
        given = {"pipeline_parallel_size": 2, **more}
        return load_config(
            {"engine": "vllm", "prefill": 0, "gpus_per_worker": gpus, "vllm_options": given}, {}
        )

    for config in (load(4), load(4, tensor_parallel_size=2), load(None, tensor_parallel_size=2)):
        assert (config.ranks("decode"), options(config, "decode")["tensor_parallel_size"]) == (4, 2)
    for gpus in (1, 3):
        with pytest.raises(ConfigError, match="a multiple of 2 GPUs"):
            load(gpus)
    with pytest.raises(ConfigError, match="pipeline_parallel_size is 'two'"):
        load(4, pipeline_parallel_size="two")
    with pytest.raises(ConfigError, match="data_parallel_size must be 1"):
        load(4, data_parallel_size=2)


def test_only_other_versions_get_a_warning():
    assert [
        version for version in ("0.32.0", "0.33.1", "0.35.2+cu130", "0.350.0") if version_warning(version)
    ] == [
        "0.33.1",
        "0.350.0",
    ]


def test_each_flash_worker_takes_four_gpus_as_one_placement_group():
    config = load_config({}, {}, FLASH)
    gpus = worker_gpus(config, {"CPU": 64, "GPU": 8})["decode"]
    declared = deployment(WorkerReplica, "decode", 1, config, gpus)
    assert config.pools == {"prefill": 1, "decode": 1}
    assert declared.ray_actor_options["num_gpus"] == 4
    assert declared._replica_config.placement_group_bundles == [{"GPU": 4}]


def test_workers_that_share_a_gpu_share_its_memory():
    config = load_config({"engine": "vllm"}, {})
    gpus = worker_gpus(config, {"GPU": 1})["decode"]
    assert options(with_gpu_share(config, "decode", gpus), "decode") == {"gpu_memory_utilization": 0.45}
    assert options(with_gpu_share(config, "decode", 1), "decode") == {}
