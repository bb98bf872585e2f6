"""Compiled operations on one row at a time. All take and give float32."""

import math

import torch
from torch import Tensor

from workers.engines.torch.kernels.library import Kernels, address


def rms_norm(kernels: Kernels, x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    x = x.contiguous()
    out, rows, width = torch.empty_like(x), math.prod(x.shape[:-1]), x.shape[-1]
    given = address(x, *x.shape)
    kernels.rms_norm(out.data_ptr(), given, rows, width, address(gain, width), eps, torch.get_num_threads())
    return out
