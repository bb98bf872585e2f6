"""Starts vLLM's engine core with Baton's connector, and refuses what the handoff could not carry."""

import dataclasses
import difflib
import json
import logging
import os
import secrets
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from xxhash import xxh3_128_hexdigest

from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import Shard
from transfer.transports.ucx_settings import set_up_ucx
from workers.api.config import EngineConfig
from workers.api.vllm_options import (
    UnsupportedError,
    check_options,
    version_warning,
    with_speculation,
    worker_ranks,
)
from workers.api.vllm_requirements import check_heads, check_ninja, check_nvcc, check_shared_memory
from workers.checkpoint.files import Checkpoint, locate, require_protected_code
from workers.engines.base.file_digests import digest_files
from workers.engines.base.warm_up import warm_up_batches
from workers.engines.vllm.drafter import check_drafter, check_drafter_files, drafter_identity
from workers.engines.vllm.kernel_cache import choose_kernel_cache
from workers.engines.vllm.variant import variant_identity
from workers.permissions import temp_folder_problem

if TYPE_CHECKING:
    from workers.engines.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # A worker's ranks are on one node.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # A forked rank would inherit gRPC's threads' locks.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # A single rank needs no process of its own.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # By default each worker would take all of the cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Its own 300 s would end a step that compiles. --start-seconds and --hang-seconds limit steps.
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",
}
_CPU_CACHE_BYTES = 1 << 30


def load(config: EngineConfig, settings: HandoffSettings) -> tuple["VllmEngine", Sequence[Shard]]:
    """Blocks. Raises `UnsupportedError` or `CheckpointError`, besides what vLLM raises."""
    check_options(config.vllm_options, disaggregated=config.disaggregated)
    checkpoint = locate(config.model, config.revision, weights=True)
    if config.vllm_options.get("trust_remote_code"):
        require_protected_code(checkpoint)
    check_drafter_files(config.vllm_options)
    # Each rank unpickles what comes to its socket there.
    if problem := temp_folder_problem():
        raise UnsupportedError(problem)
    check_heads(checkpoint.config, config.pool_ranks)
    check_shared_memory([worker_ranks(config.vllm_options)])
    _prepare_environment(config)
    # To move experts, vLLM may start a NIXL agent before ours. The two must have the same settings.
    set_up_ucx(settings, torch.cuda.device_count() > 0, os.environ)
    # vLLM reads its variables when it is imported.
    from workers.engines.vllm.engine import VllmEngine

    _check_compilers(checkpoint)
    vllm_config = configure(config, checkpoint)
    thread = ThreadPoolExecutor(1, "model")
    starting = thread.submit(_start_core, vllm_config, config.threads)
    weights = digest_files(checkpoint.weight_files)
    core = starting.result()
    try:
        engine = VllmEngine(core, thread, checkpoint, _identity(vllm_config, checkpoint, weights), settings)
    except BaseException:
        thread.submit(core.shutdown).result()
        raise
    if _compiles_kernels(vllm_config):
        step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        engine.warm_up_batches = warm_up_batches(engine.max_length, step_tokens)
    return engine, engine.shards


def configure(config: EngineConfig, checkpoint: Checkpoint) -> Any:
    """vLLM's config: Baton's defaults, then the pool's options, then what Baton depends on."""
    from vllm import __version__
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    from workers.engines.vllm.opaque import has_recurrent_state, needs_opaque_cache, with_opaque_cache
    from workers.engines.vllm.sampling import uses_v1_runner

    if warning := version_warning(__version__):
        log.warning(warning)
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in config.vllm_options.keys() - known:
        hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1))
        raise UnsupportedError(f"vLLM {__version__} has no option {name}{hint}")
    device = current_platform.device_type
    if config.device not in ("auto", device):
        raise UnsupportedError(f"this build of vLLM runs on {device}, not {config.device}; change --device")
    if config.deterministic and device != "cuda":
        raise UnsupportedError("vLLM has batch-invariant kernels only for CUDA; drop --deterministic")
    options: dict[str, Any] = {"dtype": config.dtype, "max_model_len": config.max_length}
    if device == "cpu":
        # By default each worker would take most of the memory, and compile for minutes.
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        if config.dtype == "auto" and not torch.cpu._is_avx512_bf16_supported():
            options["dtype"] = "float32"
        if checkpoint.config.get("kv_lora_rank"):
            # With vLLM's own CPU operators, MLA's answers are wrong, and change with the batch.
            options["compilation_config"] = {"custom_ops": ["none"]}
    if worker_ranks(config.vllm_options) > 1:
        # Inside a placement group vLLM would choose its Ray executor, which wants a bundle for each GPU.
        options["distributed_executor_backend"] = "mp"
    options |= with_speculation(config.vllm_options)
    options["hf_overrides"] = checkpoint.context_override | options.get("hf_overrides", {})
    options |= {
        "model": str(checkpoint.path),
        "skip_tokenizer_init": True,
        "scheduling_policy": "priority",
        # It is for requests that have none. With one seed for all, workers would repeat each other's draws.
        "seed": secrets.randbits(31),
        "swa_bounded_replay": bool(options.get("swa_bounded_replay")),
    }
    module, connector = "connector", "BatonConnector"
    if not config.disaggregated and needs_opaque_cache(options):
        module, connector, options = "opaque", "OpaqueConnector", with_opaque_cache(options)
    options["kv_transfer_config"] = KVTransferConfig(
        kv_connector=connector,
        kv_connector_module_path=f"workers.engines.vllm.{module}",
        kv_role="kv_both",
        kv_connector_extra_config={"pool_ranks": list(config.pool_ranks)},
    )
    # The context gives the limits of a step that `vllm serve` would choose for this device.
    vllm_config = EngineArgs(**options).create_engine_config(UsageContext.OPENAI_API_SERVER)
    if config.disaggregated and has_recurrent_state(vllm_config.model_config):
        raise UnsupportedError(
            "a handoff cannot carry this model's recurrent state; serve it with --prefill 0"
        )
    check_drafter(vllm_config)
    if vllm_config.speculative_config:
        # vLLM copies this before a platform that cannot cut prompts raises it. Long ones would never run.
        scheduling = vllm_config.scheduler_config
        scheduling.max_num_scheduled_tokens = scheduling.max_num_batched_tokens
    if uses_v1_runner(vllm_config):
        from workers.engines.vllm.v1_sampler import use_v1_sampler

        use_v1_sampler(vllm_config)
    return vllm_config


def _prepare_environment(config: EngineConfig) -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    choose_kernel_cache()
    if config.deterministic and torch.cuda.device_count():
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    if not torch.cuda.device_count():
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    ranks = worker_ranks(config.vllm_options)
    os.environ["OMP_NUM_THREADS"] = str(max(1, config.threads // ranks))
    if torch.cuda.device_count():
        # Lets vLLM go down to one thread once the weights are loaded. More would only spin beside a GPU.
        os.environ["VLLM_OMP_NUM_THREADS_SET_BY_VLLM"] = "1"
    # pip puts vLLM's ninja there, which is on PATH only in an activated environment.
    if (scripts := sysconfig.get_path("scripts")) not in (folders := os.get_exec_path()):
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])


def _check_compilers(checkpoint: Checkpoint) -> None:
    """Without them vLLM turns some kernels off. Only DeepSeek's sparse attention has no others."""
    from vllm.platforms import current_platform
    from vllm.utils.flashinfer import has_flashinfer
    from vllm.utils.import_utils import has_deep_gemm

    if current_platform.is_cuda() and checkpoint.config.get("index_topk"):
        lacks_flashinfer = current_platform.is_device_capability_family(120) and not has_flashinfer()
        if lacks_flashinfer or has_deep_gemm():
            check_nvcc(os.environ)
        if lacks_flashinfer:
            check_ninja(os.environ)


def _compiles_kernels(vllm_config: Any) -> bool:
    from vllm.triton_utils import HAS_TRITON

    return bool(HAS_TRITON or vllm_config.device_config.device_type != "cpu")


def _start_core(vllm_config: Any, threads: int) -> Any:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor

    from workers.engines.vllm.sampling import uses_v1_runner

    torch.set_num_threads(threads)
    # The last turns vLLM's own statistics off. Its name differs between releases.
    core = EngineCore(vllm_config, Executor.get_class(vllm_config), False)
    if vllm_config.speculative_config and uses_v1_runner(vllm_config):
        from workers.engines.vllm.v1_sampler import add_v1_sampler

        core.model_executor.collective_rpc(add_v1_sampler)
    return core


def _identity(vllm_config: Any, checkpoint: Checkpoint, weights: str) -> dict[str, str]:
    from vllm import __version__, envs

    model = vllm_config.model_config
    pool_ranks = vllm_config.kv_transfer_config.get_from_extra_config("pool_ranks", ())
    ranks = pool_ranks or [vllm_config.parallel_config.tensor_parallel_size]
    settings = json.dumps([checkpoint.config, model.hf_overrides], sort_keys=True, default=str)
    return {
        "engine": f"vllm {__version__}",
        "weights": weights,
        "config": xxh3_128_hexdigest(settings.encode()),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": str(model.quantization),
        "kv_cache_dtype": str(vllm_config.cache_config.cache_dtype),
        "tensor_parallel_size": " and ".join(map(str, ranks)),
        "deterministic": str(bool(envs.VLLM_BATCH_INVARIANT)),
        **variant_identity(vllm_config),
        **drafter_identity(vllm_config, checkpoint, digest_files),
    }
