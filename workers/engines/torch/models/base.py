"""What the engine needs of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from transfer.pages.layout import Layout
from workers.engines.torch.batch import Batch
from workers.engines.torch.options import ModelOptions


class Model(ABC):
    @staticmethod
    @abstractmethod
    def layout(config: Mapping[str, Any], options: ModelOptions) -> Layout:
        """The model's state, from its `config.json` alone."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, torch.Tensor], options: ModelOptions):
        """`weights` reads each tensor from disk when asked, as stored, on the CPU."""

    @abstractmethod
    def forward(self, batch: Batch, cache: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Write the new tokens' state, and return float32 logits for `batch.logit_rows`.

        `cache` has each plane as uint8 `[pages, page_bytes]`. Pages that are not a sequence's own may hold
        anything, NaN included.
        """
