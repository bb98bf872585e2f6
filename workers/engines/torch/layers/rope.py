"""Rotary position embeddings, with the scalings that checkpoints ask for."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workers.checkpoint.files import CheckpointError


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's settings, from `rope_parameters` or the older `rope_theta` and `rope_scaling`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    defaults = {
        "rope_theta": config.get("rope_theta") or 10000.0,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return defaults | {key: value for key, value in given.items() if value is not None}


class Rope:
    """The angles for `dim` rotated channels."""

    def __init__(self, parameters: Mapping[str, Any], dim: int, device: torch.device) -> None:
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        self.scale = 1.0
        match parameters.get("rope_type") or parameters.get("type") or "default":
            case "default":
                pass
            case "linear":
                frequencies = frequencies / parameters["factor"]
            case "llama3":
                frequencies = _llama3(frequencies, parameters)
            case "yarn":
                frequencies, self.scale = _yarn(frequencies, parameters), _yarn_scale(parameters)
            case other:
                raise CheckpointError(f"the torch engine lacks RoPE scaling {other!r}; use --engine vllm")
        self.frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, float32 `[*positions.shape, dim / 2]`."""
        angles = positions[..., None].float() * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


def _slow_down(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    share = share.clamp(0, 1)
    return frequencies / factor * share + frequencies * (1 - share)


def _llama3(frequencies: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    rotations = parameters["original_max_position_embeddings"] * frequencies / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _slow_down(frequencies, parameters["factor"], (high - rotations) / (high - low))


def _yarn(frequencies: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    pairs = len(frequencies)

    def pair_with(rotations: float) -> float:
        context = parameters["original_max_position_embeddings"]
        return pairs * math.log(context / (rotations * math.tau), parameters["rope_theta"])

    low, high = pair_with(parameters.get("beta_fast") or 32), pair_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return _slow_down(frequencies, parameters["factor"], (torch.arange(pairs) - low) / (high - low or 0.001))


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def _yarn_scale(parameters: Mapping[str, Any]) -> float:
    if (given := parameters.get("attention_factor")) is not None:
        return float(given)
    factor, own, overall = parameters["factor"], parameters.get("mscale"), parameters.get("mscale_all_dim")
    return yarn_mscale(factor, own) / yarn_mscale(factor, overall) if own and overall else yarn_mscale(factor)
