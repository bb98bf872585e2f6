"""Settings for SGLang, checked before anything starts, and held to SGLang's source where it is installed."""

import argparse
import re
from fnmatch import filter as matching
from pathlib import Path

import pytest

from orchestrator.cluster.resources import with_gpu_share, worker_gpus
from orchestrator.config.errors import ConfigError
from orchestrator.config.growth import why_no_prefill
from orchestrator.config.settings import Config
from orchestrator.config.sources import load_config
from tests.support.paths import ROOT
from tests.support.sglang_workers import needs_sglang
from workers.api import sglang_options
from workers.api.sglang_options import ALIKE_IN_BOTH_POOLS, by_field, check_options
from workers.api.vllm_options import UnsupportedError
from workers.checkpoint.files import Checkpoint
from workers.engines.registry import load_engine

FLASH = ROOT / "configs" / "v4-flash-4p4d-sglang.yaml"
PASSED = Path(__file__).with_name("passed_options.txt")


def load(**flags):
    return load_config({"engine": "sglang"} | flags, {})


def options(config, role):
    return config.worker(role, host="127.0.0.1", threads=1).engine.sglang_options


def test_a_pools_options_override_the_common_ones_and_batons_own():
    flags = {"engine": "sglang", "max_sequences": "64", "chunk_tokens": "512", "cache_tokens": "4096"}
    flags["sglang_options"] = '{"--chunked-prefill-size": 1024, "tp": 2, "random_seed": null}'
    config = load_config(flags, {"BATON_DECODE_SGLANG_OPTIONS": '{"max_running_requests": 8}'})
    # As the config reaches the process that deploys it.
    config = Config.model_validate_json(config.model_dump_json(exclude_unset=True))
    common = {"chunked_prefill_size": 1024, "max_total_tokens": 4096, "tp_size": 2}
    assert options(config, "prefill") == common | {"max_running_requests": 64}
    assert options(config, "decode") == common | {"max_running_requests": 8}
    assert options(load(), "decode") == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sglang_options": {"disaggregation-transfer-backend": "mooncake"}}, "Baton does the handoff"),
        ({"prefill_sglang_options": {"enable-hicache": True}}, "prefill pool.*enable_hierarchical_cache"),
        ({"sglang_options": {"hicache_ratio": 2}}, "outside the handoff"),
        ({"sglang_options": {"disaggregation_decode_host_receive_threshold": 0}}, "outside the handoff"),
        ({"sglang_options": {"weight-cache-mode": "daemon"}}, "weight_cache_mode cannot be daemon"),
        ({"sglang_options": {"dp": 4}}, "dp_size must be 1"),
        ({"sglang_options": {"speculative_accept_threshold_acc": 0.5}}, "would not give"),
        ({"sglang_options": {"context-length": 4096}}, "Baton's setting max_length"),
        ({"sglang_options": {"reasoning_parser": "deepseek-v4"}}, "router renders prompts"),
        ({"sglang_options": {"allowed_media_domains": ["a.example"]}}, "text generation only"),
        ({"sglang_options": {"delete-ckpt-after-loading": True}}, "router is the server"),
        ({"sglang_options": {"tp_size": "two"}}, "whole number"),
        ({"sglang_options": {"tp_size": 2}, "gpus_per_worker": 4}, "remove gpus_per_worker"),
        ({"decode_gpus_per_worker": 2}, "tp_size is 1 for prefill and 2 for decode"),
        ({"decode_sglang_options": {"speculative_algorithm": "DSPARK"}}, "unset for prefill and DSPARK"),
        ({"decode_sglang_options": {"speculative_eagle_topk": 4}}, "unset for prefill and 4"),
        ({"decode_sglang_options": {"enable_deterministic_inference": True}}, "unset for prefill and True"),
        ({"prefill_sglang_options": {"disaggregation_max_top_logprobs_num": 20}}, "20 for prefill and unset"),
        ({"sglang_options": "--tp 4"}, "--sglang-options is '--tp 4'"),
        ({"index_dtype": "fp8"}, "index_dtype is for the torch engine"),
        ({"vllm_options": {"seed": 1}}, "use --engine vllm"),
        ({"engine": "vllm", "sglang_options": {"tp": 2}}, "use --engine sglang"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, message):
    with pytest.raises(ConfigError, match=message):
        load(**flags)


@pytest.mark.parametrize("name", ["SGLANG_SIMULATE_ACC_LEN", "SGLANG_SIMULATE_UNIFORM_EXPERTS"])
def test_a_worker_does_not_start_with_a_variable_that_gives_wrong_answers(name, monkeypatch, tmp_path):
    monkeypatch.setenv(name, "1")
    with pytest.raises(UnsupportedError, match=f"wrong answers; unset {name}"):
        load_engine(load(model=str(tmp_path)).worker("decode", host="127.0.0.1", threads=1))


def test_what_is_turned_off_is_no_reason_to_refuse():
    given = {
        "enable_lora": False,
        "dp_size": 1,
        "weight_cache_mode": "off",
        "speculative_accept_threshold_acc": 1.0,
    }
    assert options(load(sglang_options=given), "decode") == given


def test_a_server_without_prefill_workers_can_get_none():
    assert "started as a decode server" in why_no_prefill(load(prefill=0))
    assert why_no_prefill(load()) is None


def test_workers_take_a_gpu_for_each_rank_or_share_ones_memory():
    assert worker_gpus(load_config({}, {}, FLASH), {"GPU": 8}) == {"prefill": 4, "decode": 4}
    assert options(load(gpus_per_worker=2), "prefill") == {"tp_size": 2}
    assert options(with_gpu_share(load(), "decode", 0.5), "decode") == {"mem_fraction_static": 0.4}
    own = load(sglang_options={"mem-fraction-static": 0.3})
    assert options(with_gpu_share(own, "decode", 0.5), "decode") == {"mem_fraction_static": 0.3}


def test_the_manuals_config_has_the_options_of_the_commands_that_it_replaces(tmp_path):
    page = (ROOT / "docs/use/sglang.md").read_text().replace("\\\n", "")
    (file := tmp_path / "config.yaml").write_text(re.search("```yaml\n([^`]*)", page)[1])
    config, commands = load_config({}, {}, file), re.findall("-m sglang.launch_server (.*)", page)
    for role, command in zip(("prefill", "decode"), commands, strict=True):
        flags = by_field(dict(re.findall(r"(--\S+) (\S+)", command)))
        assert (config.model, str(config.max_length)) == (flags["model_path"], flags["context_length"])
        kept = {name: value for name, value in flags.items() if passes(name)}
        assert {name: str(value) for name, value in options(config, role).items()} == kept


@pytest.fixture(scope="module")
def fields():
    from sglang.srt.server_args import ServerArgs

    return [name for name in ServerArgs.__struct_fields__ if not name.startswith("_")]


@pytest.fixture(scope="module")
def parser():
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(exit_on_error=False))
    return parser


def passes(name):
    try:
        check_options({name: 2})
    except UnsupportedError:
        return False
    return True


@needs_sglang
def test_each_of_sglangs_options_is_refused_or_known_to_pass(fields):
    """For a new one, find out whether it keeps state that the handoff lacks. Then refuse it, or list it."""
    assert set(filter(passes, fields)) == set(PASSED.read_text().split())


@needs_sglang
def test_the_tables_name_only_options_that_sglang_has(fields):
    from sglang.srt.server_args import REMOVED_FLAGS

    tables = sglang_options._REFUSED, sglang_options._ONE_ONLY
    named = [name for table in tables for names in table.values() for name in names.split()]
    named += [*sglang_options._BATONS_OWN, *sglang_options._REFUSED_VALUES, *ALIKE_IN_BOTH_POOLS]
    known = [*fields, *by_field(dict.fromkeys(REMOVED_FLAGS, True))]
    assert [name for name in named if not matching(known, name)] == []
    assert set(sglang_options._BATONS_OWN.values()) <= Config.model_fields.keys()


@needs_sglang
def test_every_spelling_of_its_command_line_is_understood(fields, parser):
    current = [
        each for each in parser._actions if each.dest in fields and "Deprecated" not in type(each).__name__
    ]
    spellings = {flag: each.dest for each in current for flag in each.option_strings if flag[:5] != "--no-"}
    assert {flag: dest for flag, dest in spellings.items() if by_field({flag: 1}) != {dest: 1}} == {}


@needs_sglang
@pytest.mark.full
def test_a_clients_priority_preempts_no_other_answer(tmp_path):
    """Without a prefill pool, SGLang would preempt for each request with an earlier place in the queue."""
    from workers.engines.sglang.ranks.arguments import server_arguments

    engine = load(prefill=0).worker("decode", host="127.0.0.1", threads=1).engine
    arguments = server_arguments(engine, Checkpoint(tmp_path, {}), on_cpu=False)
    assert arguments.enable_priority_scheduling and arguments.disable_priority_preemption
