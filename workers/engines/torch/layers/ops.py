"""Building blocks whose result for a row does not depend on the other rows.

On a CPU, torch's own `silu`, `sigmoid` and `softplus` round the last elements of a tensor differently from
the rest. `exp`, `log1p` and arithmetic do not, so the versions here are made of those.
"""

from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from workers.engines.torch.kernels import rowwise
from workers.engines.torch.kernels.half_weights import HalfWeight
from workers.engines.torch.kernels.library import Kernels
from workers.engines.torch.kernels.matrix import Matrix
from workers.engines.torch.options import ModelOptions

_TILE_ROWS = {"cpu": 16, "cuda": 128}

_SMALL_WEIGHT = 2**16

# For each kind and size of product: whether doing it at once gives the bits that tiles give.
_agrees_with_tiles: dict[Hashable, bool] = {}


class Linear:
    """`x @ weight.T + bias` in `options.dtype`. On a CPU only a packed copy of the weight is kept."""

    def __init__(self, weight: Tensor, bias: Tensor | None, options: ModelOptions) -> None:
        self.out_features, self.in_features = weight.shape
        self._options = options
        self.matrix: Matrix | None = None
        if options.kernels:
            rounded = None if bias is None else bias.to(options.dtype)
            self.matrix = Matrix(options.kernels, narrowest(weight, options), rounded)
            return
        self._packed = _can_pack(options)
        weight = weight.to(options.device, options.dtype).contiguous()
        self._bias = None if bias is None else bias.to(options.device, options.dtype, copy=True)
        self._half = HalfWeight.of(weight, self._bias) if self._packed else None
        # Tiles are the last resort, so all rows of one must round alike.
        if self._half and options.deterministic and not self._is_invariant(_TILE_ROWS["cpu"], False):
            self._half = None
        if not self._half:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16) if self._packed else weight

    def __call__(self, x: Tensor, *, activate: bool = False) -> Tensor:
        """With `activate`, SiLU follows, within the same kernel where that can be."""
        if x.dim() != 2:
            return self(x.flatten(0, -2), activate=activate).view(*x.shape[:-1], self.out_features)
        rows = x.shape[0]
        if not rows:
            return x.new_empty(0, self.out_features)
        if self.matrix:
            result = self.matrix(x.float().contiguous())
            return (silu(result) if activate else result).to(x.dtype)
        padded = self._bucket(rows) if self._packed else rows
        if self._options.deterministic and not self._is_invariant(padded, activate):
            return in_tiles(partial(self.product, activate=activate), x)
        if padded == rows:
            return self.product(x.contiguous(), activate)
        return self.product(functional.pad(x, (0, 0, 0, padded - rows)), activate)[:rows]

    def product(self, x: Tensor, activate: bool = False) -> Tensor:
        """One call of the kernel, which may round differently for each number of rows."""
        if self._half:
            return silu(self._half(x)) if activate else self._half(x)
        if self._packed:
            after = "swish" if activate else "none"
            result: Tensor = torch.ops.mkldnn._linear_pointwise.default(
                x, self._weight, self._bias, after, [], ""
            )
            return result
        result = functional.linear(x, self._weight, self._bias)
        return silu(result) if activate else result

    def _bucket(self, rows: int) -> int:
        """How many rows to compute."""
        if self._half:
            # FBGEMM's kernels for one or two rows sum in another order, and it splits some sizes into those.
            sizes = range(rows, rows + 3 * self._options.deterministic)
            return next((size for size in sizes if self._is_invariant(size, False)), rows)
        # oneDNN compiles and keeps half a megabyte of kernel for each number of rows, so few are used.
        if self.out_features * self.in_features < _SMALL_WEIGHT:
            return 1 << (rows - 1).bit_length()
        step = 1 if rows <= 8 else 4 if rows <= 32 else max(8, 1 << rows.bit_length() - 5)
        return -(-rows // step) * step

    def _is_invariant(self, rows: int, activate: bool) -> bool:
        # A kernel usually sums in one order at every size, but does not promise to, so each size is tried
        # once. A 16-bit result would hide another order from the trial.
        if not self._packed or self._options.dtype != torch.float32:
            return False
        kernel = "half" if self._half else activate
        key = self.out_features, self.in_features, self._bias is None, kernel, rows, torch.get_num_threads()
        if (agrees := _agrees_with_tiles.get(key)) is None:
            product, generator = partial(self.product, activate=activate), torch.Generator().manual_seed(0)
            trials = torch.randn(-(-32 // self.out_features), self.in_features, generator=generator)
            agrees = _agrees_with_tiles[key] = all(
                bool((product(trial.repeat(rows, 1)) == expected).all())
                for trial, expected in zip(trials, in_tiles(product, trials), strict=True)
            )
        return agrees


def narrowest(weight: Tensor, options: ModelOptions) -> Tensor:
    """In the model's dtype, unless it is saved in a narrower one. Widening it as it is used loses nothing."""
    return weight.to(options.device, min(options.dtype, weight.dtype, key=lambda dtype: dtype.itemsize))


def _can_pack(options: ModelOptions) -> bool:
    if options.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if options.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return options.dtype == torch.float32


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a row-wise function to a fixed number of rows at a time, so that it always picks one kernel."""
    tile, rows = _TILE_ROWS[x.device.type], x.shape[0]
    padded = x.new_zeros(-(-rows // tile) * tile, *x.shape[1:])
    padded[:rows] = x
    return torch.cat([function(part) for part in padded.split(tile)])[:rows]


def ordered_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Float32 `[batch, m, k] @ [batch, k, n]`, each element summed in the order of `k`.

    So an element's bits depend on no shape, and zeros that pad `k` change nothing. It is as fast as `bmm`
    where that sums in the same order, which on a CPU it tends to for `k` up to 128.
    """
    if not a.is_cuda and b.stride(2) == 1 and _bmm_is_ordered(*a.shape, b.shape[2], torch.get_num_threads()):
        return torch.bmm(a, b)
    return _by_bags(a, b)


def _by_bags(a: Tensor, b: Tensor) -> Tensor:
    batch, m, k = a.shape
    rows = torch.arange(batch * k, device=a.device).view(batch, 1, k).expand(batch, m, k).reshape(-1)
    starts = torch.arange(0, len(rows), k, device=a.device)
    return weighted_rows(b.contiguous().flatten(0, 1), rows, starts, a.reshape(-1)).view(batch, m, -1)


@lru_cache(maxsize=16384)
def _bmm_is_ordered(batch: int, m: int, k: int, n: int, threads: int) -> bool:
    if min(m, n) < 4:
        return False
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.rand(batch, *shape, generator=generator) - 0.5 for shape in ((m, k), (k, n)))
    return torch.equal(torch.bmm(a, b), _by_bags(a, b))


def weighted_rows(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """For each run of `rows` that begins at one of `starts`, the rows' weighted sum, taken in order."""
    return torch.embedding_bag(table, rows, starts, False, 0, False, weights.contiguous())[0]


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, kernels: Kernels | None = None) -> Tensor:
    """Normalise the last dimension in float32, and scale in `x`'s dtype."""
    if kernels and x.dtype == torch.float32:
        return rowwise.rms_norm(kernels, x, None if weight is None else weight.float(), eps)
    if x.is_cuda:
        # The fused kernel gives each row a block of its own; `mean` would split rows by their number.
        normed = functional.rms_norm(x, x.shape[-1:], None, eps)
    else:
        wide = x.float()
        mean = torch.linalg.vecdot(wide, wide).div_(_constant(x.shape[-1]))
        normed = (wide * mean.add_(_constant(eps)).rsqrt_().unsqueeze_(-1)).to(x.dtype)
    return normed if weight is None else normed * weight


@cache
def _constant(value: float) -> Tensor:
    """Torch would convert a Python number anew in every call, which costs more than a small operation."""
    return torch.tensor(value, dtype=torch.float32)


def sigmoid(x: Tensor) -> Tensor:
    return x.float().neg().exp_().add_(1).reciprocal_().to(x.dtype)


def silu(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide / wide.neg().exp_().add_(1)).to(x.dtype)


def softplus(x: Tensor) -> Tensor:
    wide = x.float()
    return wide.abs().neg_().exp_().log1p_().add_(wide.clamp(min=0)).to(x.dtype)
