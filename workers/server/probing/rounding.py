"""How much of a difference between two answers rounding can explain. benchmarks/rounding.py measures it."""

from collections.abc import Mapping
from enum import Enum, auto

import torch

from workers.api.config import EngineConfig


class Rounding(Enum):
    NONE = auto()
    """Measured, and the same in any batch."""
    SMALL = auto()
    """Measured, and far below the tolerance."""
    UNKNOWN = auto()
    """Not measured, or as large as a fault's effect. A difference only raises an alert."""

    @property
    def tolerance(self) -> float:
        """Of a logprob."""
        return 1.0 if self is Rounding.UNKNOWN else 0.01


def rounding_of(config: EngineConfig, identity: Mapping[str, str]) -> Rounding:
    measured = (
        (config.device == "cpu" or not torch.cuda.is_available())
        and identity.get("dtype") == "float32"
        and config.index_dtype == "auto"
        and identity.get("quantization", "None") == "None"
        and identity.get("kv_cache_dtype", "auto") == "auto"
        and identity.get("tensor_parallel_size", "1") == "1"
    )
    if not measured:
        return Rounding.UNKNOWN
    return Rounding.NONE if identity["deterministic"] == "True" else Rounding.SMALL
