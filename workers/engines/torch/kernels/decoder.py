"""The layers of Llama and its kin in compiled code: norms, products, RoPE, paged attention and the MLP."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_float, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from workers.engines.torch.kernels.library import FORMATS, Kernels, address, check_heads, indexes
from workers.engines.torch.kernels.matrix import Matrix, MatrixFields


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    mlp_norm: Tensor
    head_norms: Tensor | None
    """`[heads + kv_heads, dim]`."""
    qkv: Matrix
    out: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix


class Shape(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64) for name in ("layers", "heads", "kv_heads", "dim", "page_tokens", "format")
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in LayerWeights._fields[:3]),
        *((name, MatrixFields) for name in LayerWeights._fields[3:]),
    )


class _Decoder(ctypes.Structure):
    _fields_ = (
        ("shape", Shape),
        ("layers", ctypes.POINTER(_Layer)),
        *((name, c_float) for name in ("eps", "query_scale", "residual_scale")),
    )


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "threads")),
        *((name, c_void_p) for name in ("positions", "tables", "pages", "cache")),
    )


class Places(NamedTuple):
    """Row `r` is at `positions[r]` of the sequence whose page table begins at `pages[tables[r]]`."""

    positions: Tensor
    tables: Tensor
    pages: Tensor


class Decoder:
    """Computes in float32, whatever the dtype of the weights and of the pages."""

    def __init__(
        self,
        kernels: Kernels,
        layers: Sequence[LayerWeights],
        *,
        heads: int,
        kv_heads: int,
        dim: int,
        page_tokens: int,
        page_dtype: torch.dtype,
        eps: float,
        query_scale: float,
        residual_scale: float,
    ) -> None:
        if min(len(layers), heads, kv_heads, dim, page_tokens) < 1 or heads % kv_heads or dim % 2:
            raise IndexError(f"no attention has {heads} heads of {dim} on {kv_heads} key heads")
        check_heads(heads // kv_heads, dim)
        self._kernels, self._layers, self._page_dtype = kernels, tuple(layers), page_dtype
        self._shape = Shape(len(layers), heads, kv_heads, dim, page_tokens, FORMATS[page_dtype])
        self._page_elements = len(layers) * 2 * kv_heads * dim * page_tokens
        self._hidden, self._inner = layers[0].qkv.inputs, max(layer.gate.outputs for layer in layers)
        described = (_Layer * len(layers))(*map(self._describe, layers))
        self._fields = _Decoder(self._shape, described, eps, query_scale, residual_scale)
        self._room = torch.empty(0)

    def _describe(self, layer: LayerWeights) -> _Layer:
        s, hidden, inner, matrices = self._shape, self._hidden, layer.gate.outputs, layer[3:]
        attention = [((s.heads + 2 * s.kv_heads) * s.dim, hidden), (hidden, s.heads * s.dim)]
        wanted = [*attention, (inner, hidden), (inner, hidden), (hidden, inner)]
        if (found := [(matrix.outputs, matrix.inputs) for matrix in matrices]) != wanted:
            raise IndexError(f"a layer's matrices have the shapes {found}, not {wanted}")
        return _Layer(
            address(layer.attention_norm, hidden),
            address(layer.mlp_norm, hidden),
            address(layer.head_norms, s.heads + s.kv_heads, s.dim),
            *(matrix.fields for matrix in matrices),
        )

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, places: Places, cache: Tensor, wanted: Tensor
    ) -> Tensor:
        """Write the rows' keys and values, and return the last layer's result for the `wanted` rows.

        `x` is overwritten. The angles are `[rows, dim / 2]`, and `cache` is `[pages, page elements]`.
        """
        s, rows, model = self._shape, x.shape[0], byref(self._fields)
        heads = x.new_empty(rows, (s.heads + 2 * s.kv_heads) * s.dim)
        angles = address(cos, rows, s.dim // 2), address(sin, rows, s.dim // 2)
        self._kernels.write_state(
            model, self._step(rows, places, cache), self._activations(x, heads), *angles
        )
        x, heads, positions, tables = (each.index_select(0, wanted) for each in (x, heads, *places[:2]))
        step = self._step(x.shape[0], Places(positions, tables, places.pages), cache)
        self._kernels.mix(model, step, self._activations(x, heads), s.layers - 1)
        return x

    def _step(self, rows: int, places: Places, cache: Tensor) -> object:
        listed, page_tokens = places.pages.shape[0], self._shape.page_tokens
        step = _Step(
            rows,
            torch.get_num_threads(),
            indexes(places.positions, rows, below=listed * page_tokens, of="positions"),
            indexes(places.tables, rows, below=listed, of="the starts of page tables"),
            indexes(places.pages, listed, below=cache.shape[0], of="pages"),
            address(cache, cache.shape[0], self._page_elements, dtype=self._page_dtype),
        )
        indexes(
            places.tables + places.positions // page_tokens, rows, below=listed, of="page tables' entries"
        )
        return byref(step)

    def _activations(self, x: Tensor, heads: Tensor) -> object:
        rows, widths = x.shape[0], (self._hidden, self._shape.heads * self._shape.dim, self._inner)
        # Kept from step to step, since fresh memory costs a fault for each of its pages.
        if self._room.shape[0] < rows * sum(widths):
            self._room = torch.empty(rows * sum(widths), dtype=torch.float32)
        room = (self._room.data_ptr() + 4 * rows * sum(widths[:i]) for i in range(3))
        return (c_void_p * 5)(address(x, rows, self._hidden), heads.data_ptr(), *room)
