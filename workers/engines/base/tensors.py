"""Moves host data to a device."""

import numpy as np
import numpy.typing as npt
import torch


def to_device(data: npt.ArrayLike, device: torch.device, dtype: npt.DTypeLike = np.int64) -> torch.Tensor:
    """Host data as a tensor, without waiting for the work that is queued on the device."""
    tensor = torch.from_numpy(np.asarray(data, dtype=dtype))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
