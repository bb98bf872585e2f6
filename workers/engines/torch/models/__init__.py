"""The architectures, by `model_type`. Listing them imports no torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workers.engines.torch.models.base import Model

ARCHITECTURES = {
    "llama": "llama:Llama",
    "qwen2": "llama:Llama",
    "qwen3": "llama:Llama",
    "granite": "granite:Granite",
    "granitemoehybrid": "granite:Granite4",
    "deepseek_v32": "deepseek.v32:DeepseekV32",
    "deepseek_v4": "deepseek.v4:DeepseekV4",
}


def model_class(model_type: str) -> "type[Model]":
    """The class for one of `ARCHITECTURES`."""
    found: type[Model] = resolve_name(f"{__name__}.{ARCHITECTURES[model_type]}")
    return found
