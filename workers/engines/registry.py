"""Builds the engine that a worker's config names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pkgutil import resolve_name

from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import Shard
from workers.api.config import EngineConfig, EngineName, WorkerConfig
from workers.api.engine import Engine

Loader = Callable[[EngineConfig, HandoffSettings], tuple[Engine, Sequence[Shard]]]

# By name, so that a worker imports only its own engine.
LOADERS: Mapping[EngineName, str] = {
    "torch": "workers.engines.torch.start:load",
    "vllm": "workers.engines.vllm.start:load",
    "sglang": "workers.engines.sglang.start:load",
}


def load_engine(config: WorkerConfig) -> tuple[Engine, Sequence[Shard]]:
    """A warm engine, and the memory of its ranks. Blocks."""
    load: Loader = resolve_name(LOADERS[config.engine.engine])
    return load(replace(config.engine, role=config.role), config.handoff)
