"""Starts the built-in engine in a worker. Apart from `engine`, which imports no transport."""

from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import LocalShard
from workers.api.config import EngineConfig
from workers.engines.torch.engine import TorchEngine


def load(config: EngineConfig, settings: HandoffSettings) -> tuple[TorchEngine, list[LocalShard]]:
    engine = TorchEngine(config)
    return engine, [LocalShard(engine.store, settings)]
