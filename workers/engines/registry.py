"""Builds the engine that a worker's config names."""

from collections.abc import Sequence

from transfer.transports.shard import LocalShard, Shard
from workers.api.config import WorkerConfig
from workers.api.engine import Engine


def load_engine(config: WorkerConfig) -> tuple[Engine, Sequence[Shard]]:
    """A warm engine, and the memory of its ranks. Blocks."""
    if config.engine.engine == "vllm":
        from workers.engines.vllm.start import start_engine

        vllm = start_engine(config.engine, config.handoff)
        return vllm, vllm.shards

    from workers.engines.torch.engine import TorchEngine

    engine = TorchEngine(config.engine)
    return engine, [LocalShard(engine.store, config.handoff)]
