"""What Baton uses of vLLM, checked against the source of the installed 0.32 and of the official 0.35."""

import ast
import functools
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tests.support.paths import ROOT
from tests.support.vllm_workers import needs_vllm
from workers.api import vllm_options as options
from workers.engines.vllm import planes

pytestmark = needs_vllm

OURS = {path.stem: ast.parse(path.read_text()) for path in (ROOT / "workers/engines/vllm").glob("*.py")}
BASE = "distributed.kv_transfer.kv_connector.v1.base"
# Each is reached only on the other release.
ABSENT = {
    "0.32": {"KVCacheAccess", "kv_cache_access", planes.DFLASH_MANAGER},
    "0.35": {"AdapterLogitsProcessor"},
}
STATS = {"0.32": "log_stats", "0.35": "collect_stats"}

# A method is followed by the parameters that Baton passes, in order.
MEMBERS = {
    "v1.engine.core.EngineCore": "__init__(vllm_config,executor_class,STATS) vllm_config scheduler "
    "model_executor shutdown()",
    "v1.executor.abstract.Executor": "get_class(vllm_config) execute_model(scheduler_output,non_block) "
    "sample_tokens(grammar_output,non_block) take_draft_token_ids()",
    "v1.core.sched.scheduler.Scheduler": "add_request(request) finish_requests(request_ids,finished_status) "
    "schedule() update_from_output(scheduler_output,model_runner_output) has_requests() get_kv_connector() "
    "update_draft_token_ids(draft_token_ids) _spec_decode_step_blocks requests running kv_cache_manager",
    "v1.core.sched.output.SchedulerOutput": "make_empty() num_scheduled_tokens total_num_scheduled_tokens "
    "scheduled_cached_reqs preempted_req_ids scheduled_spec_decode_tokens has_structured_output_requests",
    "v1.core.sched.request_queue.RequestQueue": "add_request(request) remove_requests(requests) __iter__()",
    "v1.core.sched.output.CachedRequestData": "req_ids new_block_ids",
    "v1.core.sched.output.GrammarOutput": "structured_output_request_ids grammar_bitmask",
    "v1.core.kv_cache_manager.KVCacheManager": "get_blocks(request_id) get_computed_blocks(request) "
    "evict_blocks(block_ids) block_pool coordinator kv_cache_config empty_kv_cache_blocks enable_caching",
    "v1.core.kv_cache_manager.KVCacheBlocks": "blocks",
    "v1.core.kv_cache_coordinator.KVCacheCoordinator": "get_num_blocks_to_allocate(request_id,num_tokens,"
    "new_computed_blocks,num_encoder_tokens,total_computed_tokens,num_local_computed_tokens,"
    "num_tokens_main_model,apply_admission_cap) single_type_managers retention_interval "
    "cache_blocks(request,num_computed_tokens)",
    "v1.core.single_type_kv_cache_manager.SingleTypeKVCacheManager": "block_size "
    "get_num_skipped_tokens(num_computed_tokens)",
    "v1.core.single_type_kv_cache_manager.ChunkedLocalAttentionManager": "attention_chunk_size",
    "v1.core.block_pool.BlockPool": "blocks touch(blocks) free_blocks(ordered_blocks) get_num_free_blocks() "
    "get_new_blocks(num_blocks) get_cached_block(block_hash,kv_cache_group_ids) hash_block_size null_block "
    "cache_full_blocks(request,blocks,num_cached_blocks,num_full_blocks,block_size,kv_cache_group_id)",
    "v1.core.kv_cache_utils.KVCacheBlock": "block_id ref_cnt is_null block_hash",
    "v1.kv_cache_interface.KVCacheConfig": "num_blocks kv_cache_groups",
    "v1.request.Request": "spec_token_ids sampling_params "
    "request_id num_tokens num_computed_tokens is_prefill_chunk __lt__(other) "
    "append_output_token_ids(token_ids) all_token_ids arrival_time priority status block_hashes "
    "cache_salt num_prompt_tokens shared_prefix_boundary take_prefill_stats()",
    "v1.request.RequestStatus": "FINISHED_ABORTED RUNNING",
    "v1.engine.EngineCoreOutput": "request_id new_token_ids new_logprobs finish_reason "
    "new_prompt_logprobs_tensors",
    "v1.outputs.LogprobsTensors": "logprob_token_ids logprobs selected_token_ranks",
    "v1.outputs.ModelRunnerOutput": "with_kv_conn_output_only(kv_connector_output) req_ids sampled_token_ids",
    "v1.outputs.LogprobsLists": "logprob_token_ids logprobs",
    "config.vllm.VllmConfig": "max_concurrent_batches speculative_config num_speculative_tokens "
    "num_lookahead_tokens num_prefill_lookahead_tokens",
    "config.speculative.SpeculativeConfig": "method draft_model_config max_num_new_slots_for_drafting "
    "rejection_sample_method",
    "v1.outputs.DraftTokenIds": "req_ids draft_token_ids",
    "config.model.ModelConfig": "get_vocab_size() max_model_len hf_overrides quantization dtype "
    "is_hybrid is_attention_free",
    "config.compilation.CompilationConfig": "static_forward_context",
    "model_executor.layers.attention_layer_base.AttentionLayerBase": "get_attn_backend()",
    f"{BASE}.KVConnectorBase_V1": "_kv_cache_config _vllm_config _get_connector_metadata()",
}


class Source:
    def __init__(self, version, root):
        self.version, self._root = version, root

    @functools.cache  # noqa: B019
    def text(self, module):
        stem = module.replace(".", "/")
        return next(
            file.read_text()
            for name in (f"{stem}.py", f"{stem}/__init__.py")
            if (file := self._root / name).exists()
        )

    @functools.cache  # noqa: B019
    def find(self, path):
        """The class or function at a dotted path below `vllm`, following imports."""
        module, _, name = path.rpartition(".")
        for node in ast.walk(ast.parse(self.text(module or "__init__"))):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                return node
            if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
                where = f"{module}.{node.module}" if node.level else node.module.removeprefix("vllm.")
                return self.find(f"{where}.{name}")
        raise AssertionError(f"vLLM {self.version} has no {path}")


@pytest.fixture(scope="module", params=options.SUPPORTED_VERSIONS)
def source(request):
    if request.param == "0.32":
        found = Source("0.32", Path(find_spec("vllm").origin).parent)
    else:
        (wheel,) = Path(sys.prefix, "official").glob("vllm-0.35.*.whl")
        found = Source("0.35", zipfile.Path(wheel, "vllm/"))
    assert f"'{request.param}." in found.text("_version")
    return found


def methods(owner):
    return {node.name: node for node in owner.body if isinstance(node, ast.FunctionDef)}


def parameters(function):
    return [argument.arg for argument in function.args.args if argument.arg not in ("self", "cls")]


def members(owner):
    stored = [node for node in ast.walk(owner) if isinstance(getattr(node, "ctx", None), ast.Store)]
    on_self = {
        node.attr for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    fields = [
        node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
        for node in owner.body
        if isinstance(node, ast.AnnAssign | ast.Assign)
    ]
    return on_self | set(map(ast.unparse, fields)) | set(methods(owner))


def test_every_import_exists_and_every_keyword_is_taken(source):
    checked = 0
    for tree in OURS.values():
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        paths = {
            alias.asname or alias.name: f"{node.module.removeprefix('vllm.')}.{alias.name}"
            for node in imports
            for alias in node.names
            if node.module.startswith("vllm.")
            and alias.name not in {*ABSENT[source.version], "current_platform", "HAS_TRITON"}
        }
        found = {name: source.find(path) for name, path in paths.items()}
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and (owner := found.get(ast.unparse(call.func))):
                init = methods(owner).get("__init__")
                taken = parameters(init) if init else members(owner)
                assert {keyword.arg for keyword in call.keywords if keyword.arg} <= set(taken), owner.name
                checked += len(call.keywords)
    assert checked > 25


def test_the_connector_implements_and_overrides_what_vllm_calls(source):
    (connector,) = (node for node in OURS["connector"].body if getattr(node, "name", "") == "BatonConnector")
    ours = methods(connector)
    theirs = methods(source.find(f"{BASE}.KVConnectorBase_V1")) | methods(source.find(f"{BASE}.SupportsHMA"))
    abstract = {
        name for name, node in theirs.items() if "abstractmethod" in map(ast.unparse, node.decorator_list)
    }
    assert abstract
    assert abstract <= set(ours)
    for name in ours.keys() - ABSENT[source.version]:
        assert parameters(ours[name]) == parameters(theirs[name]), name


def test_every_member_that_the_engine_uses_exists(source):
    for path, used in MEMBERS.items():
        owner = source.find(path)
        for member in used.replace("STATS", STATS[source.version]).split():
            name, called, passed = member.removesuffix(")").partition("(")
            assert name in members(owner), f"{path}.{name}"
            if called:
                function, passed = methods(owner)[name], passed.split(",") if passed else []
                assert parameters(function)[: len(passed)] == passed, f"{path}.{name}"
                assert len(parameters(function)) - len(function.args.defaults) <= len(passed), (
                    f"{path}.{name}"
                )
    for kind in planes._SPANS.keys() - ABSENT[source.version]:
        source.find(f"v1.core.single_type_kv_cache_manager.{kind}")


def test_every_step_ends_in_the_hook_that_records_its_fence(source):
    runner = methods(source.find("v1.worker.gpu.kv_connector.ActiveKVConnector"))
    assert "self.post_forward(" in ast.unparse(runner["no_forward"])
    # With a drafter, 0.35 leaves it to `finalize_step`.
    last = "finalize_step" if "finalize_step" in runner else "post_forward"
    for ending in (ast.unparse(runner["post_forward"]), ast.unparse(runner[last])):
        assert ending.index("wait_for_save(") < ending.index("clear_connector_metadata(")
    sampling = ast.unparse(methods(source.find("v1.worker.gpu.model_runner.GPUModelRunner"))["sample_tokens"])
    assert sampling.rindex(".propose(") < sampling.rindex(f"self.kv_connector.{last}(")


def test_the_flash_config_and_the_refusals_name_real_options(source):
    known = members(source.find("engine.arg_utils.EngineArgs"))
    flash = yaml.safe_load((ROOT / "configs/v4-flash-4p4d.yaml").read_text())
    named = {name for key, value in flash.items() if key.endswith("vllm_options") for name in value}
    newer = {"enable_extensible_kv_cache"} if source.version == "0.32" else set()
    assert {
        *named,
        *options._REFUSED,
        *options._ONE_ONLY,
        *options._NOT_HANDED_OFF,
        *options._OTHER_PARALLELISM,
    } - newer <= known
    assert f'"{flash["vllm_options"]["kv_cache_dtype"]}"' in source.text("config.cache")
