"""Builds the engine that a worker's config names."""

from collections.abc import Sequence

from transfer.transports.shard import LocalShard, Shard
from workers.config import WorkerConfig
from workers.engine import Engine


def load_engine(config: WorkerConfig) -> tuple[Engine, Sequence[Shard]]:
    """A warm engine, and the memory of its ranks. Blocks."""
    if config.engine.engine == "vllm":
        from workers.vllm_engine.start import start_engine

        vllm = start_engine(config.engine, config.handoff)
        return vllm, vllm.shards

    from workers.torch_engine.engine import TorchEngine

    engine = TorchEngine(config.engine)
    return engine, [LocalShard(engine.store, config.handoff)]
