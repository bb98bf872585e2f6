"""Reads a DeepSeek checkpoint's config and weights, under each spelling that transformers saves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from workers.checkpoint.files import CheckpointError
from workers.engines.torch.layers.ops import Linear, rms_norm
from workers.engines.torch.options import ModelOptions


def count(default: int) -> int:
    """A config field that, unlike a size, may be 0."""
    return field(default=default, metadata={"least": 0})


@dataclass(frozen=True)
class SharedConfig:
    """What both architectures spell alike. A key that is absent or null takes transformers' default."""

    num_hidden_layers: int = 61
    mlp_layer_types: Sequence[str] = ()
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    n_routed_experts: int = 256
    n_shared_experts: int = count(1)
    index_n_heads: int = 64
    index_head_dim: int = 128

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        given = {key.name: config[key.name] for key in fields(cls) if config.get(key.name) is not None}
        for key in fields(cls):
            if key.type is int and key.name in given:
                check_size(key.name, given[key.name], key.metadata.get("least", 1))
        read = cls(**given)
        for name in ("layer_types", "mlp_layer_types", "compress_ratios"):
            kinds, layers = config.get(name), read.num_hidden_layers
            if kinds is not None and not (isinstance(kinds, list) and len(kinds) >= layers):
                raise CheckpointError(
                    f"config.json: {name} must have an item for each of its {layers} layers"
                )
        return read


def check_size(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise CheckpointError(f"config.json: {name} must be a whole number from {least} up, not {value!r}")


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    options: ModelOptions

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), self.weight, self.eps, self.options.kernels).to(self.options.dtype)


@dataclass(frozen=True)
class GroupedLinear:
    """A matrix of its own for each group: `[rows, groups, in]` to `[rows, groups, out]`."""

    groups: Sequence[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.stack([linear(part) for linear, part in zip(self.groups, x.unbind(1), strict=True)], 1)


@dataclass(frozen=True)
class ModuleWeights:
    """The tensors whose names start with `prefix`, and the small modules made of them."""

    stored: Mapping[str, Tensor]
    names: Mapping[str, str]
    """Our name for a tensor -> its name on disk."""
    options: ModelOptions
    prefix: str = ""

    @classmethod
    def open(
        cls, stored: Mapping[str, Tensor], options: ModelOptions, renames: Sequence[tuple[str, str]] = ()
    ) -> Self:
        def ours(name: str) -> str:
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            return name

        return cls(stored, {ours(name.removeprefix("model.")): name for name in stored}, options)

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=self.prefix + prefix)

    def in_float32(self) -> Self:
        """For gates, whose choices a 16-bit product would change."""
        return replace(self, options=replace(self.options, dtype=torch.float32))

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.names

    def __getitem__(self, name: str) -> Tensor:
        """The tensor as stored."""
        if name not in self:
            raise CheckpointError(
                f"the checkpoint lacks {self.prefix}{name}, which its config.json calls for"
            )
        return self.stored[self.names[self.prefix + name]]

    def require_shape(self, name: str, *shape: int) -> None:
        """For weights that only a long sequence uses, which a trial step at the start would not reach."""
        if (found := self[name].shape) != shape:
            raise CheckpointError(
                f"{self.prefix}{name} has the shape {list(found)}, but config.json calls for {list(shape)}"
            )

    def tensor(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self[name].to(self.options.device, dtype, copy=True)

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight"), eps, self.options)

    def linear(self, *names: str) -> Linear:
        """One product for several matrices that take the same input; their outputs lie side by side."""
        biases = [self[f"{name}.bias"] for name in names if f"{name}.bias" in self]
        weight = torch.cat([self[f"{name}.weight"] for name in names])
        return Linear(weight, torch.cat(biases) if biases else None, self.options)

    def grouped(self, matrices: Tensor) -> GroupedLinear:
        return GroupedLinear([Linear(matrix, None, self.options) for matrix in matrices])

    def head(self, name: str, config: SharedConfig) -> Linear:
        tied = config.tie_word_embeddings and f"{name}.weight" not in self
        return self.linear("embed_tokens" if tied else name)
