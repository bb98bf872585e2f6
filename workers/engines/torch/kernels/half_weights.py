"""Float32 products with weights that are kept in 16 bits, on x86 without the compiled kernels.

A decode step mostly waits for its weights to come from memory, and most checkpoints are saved in 16 bits.
FBGEMM widens float16 weights in its registers, so the arithmetic is float32's and half as much is read.
"""

import math
from typing import Self

import torch
from torch import Tensor

_TOP_EXPONENT = 16
"""Float16 ends just below 2 to this power."""


def _is_early_amd() -> bool:
    """Before Zen 2, which brought CLWB. Widening makes a prompt's products a third slower there.

    The kernels round differently, so a timed trial must not choose: like workers could choose apart.
    """
    features = torch.cpu.get_capabilities()
    return bool(features["sse4a"] and not features["clwb"])


class HalfWeight:
    def __init__(self, scaled: Tensor, bias: Tensor | None, scale: float) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(scaled, None if bias is None else bias * scale)
        self._unscale = torch.tensor(1 / scale)

    @staticmethod
    def is_available() -> bool:
        return torch.backends.quantized.engine == "x86" and not _is_early_amd()

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> Self | None:
        """None unless this machine gains by the kernel, and every float32 weight keeps its exact value."""
        if weight.device.type != "cpu" or not cls.is_available():
            return None
        if weight.dtype != torch.float32 or not 2**-20 < (largest := float(weight.abs().max())) < 2**20:
            return None
        # A power of two changes no digit, and lifts small bfloat16 values into float16's range.
        scale = 2.0 ** (_TOP_EXPONENT - math.frexp(largest)[1])
        scaled = weight * scale
        return cls(scaled, bias, scale) if torch.equal(scaled.half().float(), scaled) else None

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self._packed)
        return result.mul_(self._unscale)
