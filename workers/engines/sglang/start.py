"""Starts SGLang with Baton's plug-in."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import Shard
from workers.api.config import EngineConfig
from workers.api.sglang_options import check_environment, check_options
from workers.api.vllm_options import UnsupportedError
from workers.checkpoint.files import Checkpoint, locate, require_protected_code
from workers.engines.base.file_digests import digest_files
from workers.engines.base.warm_up import warm_up_batches
from workers.engines.sglang.engine import Mode, SglangEngine
from workers.engines.sglang.kernel_cache import choose_kernel_cache
from workers.engines.sglang.process import Schedulers
from workers.permissions import temp_folder_problem

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


def load(config: EngineConfig, settings: HandoffSettings) -> tuple[SglangEngine, Sequence[Shard]]:
    """Blocks. Raises `UnsupportedError`, `CheckpointError` or `SglangFailed`."""
    check_options(config.sglang_options)
    check_environment(os.environ)
    if find_spec("sglang") is None:
        raise UnsupportedError("SGLang is not installed; run pip install 'baton-serve[sglang]'")
    checkpoint = locate(config.model, config.revision, weights=True)
    drafter = _drafter(config.sglang_options)
    if config.sglang_options.get("trust_remote_code"):
        for each in filter(None, (checkpoint, drafter)):
            require_protected_code(each)
    # The worker and the ranks unpickle what comes to their sockets there.
    if problem := temp_folder_problem():
        raise UnsupportedError(problem)
    choose_kernel_cache()
    mode: Mode = config.role if config.disaggregated else "both"
    # Ray may have added to this process's path.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    schedulers = Schedulers((config, checkpoint, settings), environment)
    try:
        identity = _identity(config.sglang_options, checkpoint, drafter)
        hellos = schedulers.greet()
        engine = SglangEngine(schedulers, hellos, mode, checkpoint.vocab_size, identity, settings)
    except BaseException:
        schedulers.close()
        raise
    if not hellos[0].on_cpu:
        engine.warm_up_batches = warm_up_batches(engine.max_length, engine.step_tokens)
    return engine, engine.shards


def _drafter(options: Mapping[str, Any]) -> Checkpoint | None:
    """One in a folder is held to the rules for the model's."""
    path = options.get("speculative_draft_model_path")
    return locate(path, weights=False) if path and Path(path).is_dir() else None


def _identity(
    options: Mapping[str, Any], checkpoint: Checkpoint, drafter: Checkpoint | None
) -> dict[str, str]:
    """The part that follows from the files. The ranks add what SGLang has made of the options."""
    settings = json.dumps([checkpoint.config, options.get("json_model_override_args")], sort_keys=True)
    identity = {
        "weights": digest_files(checkpoint.weight_files),
        "config": xxh3_128_hexdigest(settings.encode()),
    }
    if drafter and drafter.path != checkpoint.path:
        weights = sorted(file for file in drafter.path.iterdir() if file.suffix in _WEIGHT_SUFFIXES)
        identity["drafter.files"] = digest_files([drafter.path / "config.json", *weights])
    elif not drafter and (name := options.get("speculative_draft_model_path")):
        identity["drafter.files"] = f"{name}@{options.get('speculative_draft_model_revision')}"
    return identity
