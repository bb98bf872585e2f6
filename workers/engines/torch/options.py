"""How a model is to compute, whatever its architecture."""

from dataclasses import dataclass

import torch

from workers.api.config import IndexDType
from workers.engines.torch.kernels.library import Kernels


@dataclass(frozen=True)
class ModelOptions:
    dtype: torch.dtype
    device: torch.device
    page_tokens: int = 16
    index_dtype: IndexDType = "auto"
    deterministic: bool = False
    """A row's result has the same bits whatever else is in the batch, and wherever chunks begin and end."""
    kernels: Kernels | None = None
    """The compiled CPU kernels. Without them, torch does everything."""
