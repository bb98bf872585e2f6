"""Float32 products with weights that stay in the 16 bits in which most checkpoints are saved."""

import ctypes
from ctypes import byref, c_int64, c_void_p

import torch
from torch import Tensor

from workers.engines.torch.kernels import huge_pages
from workers.engines.torch.kernels.library import FORMATS, Kernels, address, indexes


class MatrixFields(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias")),
        *((name, c_int64) for name in ("outputs", "inputs", "format")),
    )


class Matrix:
    """`x @ weight.T + bias`, each element summed in the order of the inputs. Keeps only a packed copy."""

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None = None) -> None:
        self._kernels = kernels
        self.outputs, self.inputs = weight.shape
        weight = _narrowest(weight).contiguous()
        width = kernels.panel_width()
        self._panels = huge_pages.zeros(-(-self.outputs // width), self.inputs, width, dtype=weight.dtype)
        self._bias = None if bias is None else bias.float().contiguous()
        self.fields = MatrixFields(
            self._panels.data_ptr(), address(self._bias, self.outputs), *weight.shape, FORMATS[weight.dtype]
        )
        given = address(weight, *weight.shape, dtype=weight.dtype)
        kernels.pack(byref(self.fields), given, torch.get_num_threads())

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        given, out = address(x, rows, self.inputs), x.new_empty(rows, self.outputs)
        self._kernels.matmul(out.data_ptr(), given, rows, byref(self.fields), 0, 1, torch.get_num_threads())
        return out

    def __getitem__(self, outputs: Tensor) -> Tensor:
        """Rows of the weight, so that a tied head also serves as the embeddings."""
        count = outputs.shape[0]
        wanted = indexes(outputs, count, below=self.outputs, of="a matrix's rows")
        out = self._panels.new_empty(count, self.inputs)
        self._kernels.unpack(out.data_ptr(), byref(self.fields), wanted, count)
        return out


def _narrowest(weight: Tensor) -> Tensor:
    """Some checkpoints were widened before they were saved."""
    if weight.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            # The first row spares most weights the full trial.
            if all(torch.equal(part.to(dtype).float(), part) for part in (weight[:1], weight)):
                return weight.to(dtype)
    return weight
