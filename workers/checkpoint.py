"""Finds a model's files and reads its config, without torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class CheckpointError(Exception):
    """The model cannot be served. The message is one line that says why and what to do."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: dict[str, Any]

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The end-of-sequence ids of the model's config and generation config."""
        generation = self.path / "generation_config.json"
        configs = [self.config, json.loads(generation.read_bytes()) if generation.exists() else {}]
        found = [config.get("eos_token_id") for config in configs]
        ids = [i for item in found if item is not None for i in (item if isinstance(item, list) else [item])]
        return tuple(dict.fromkeys(ids))


def locate(model: str, *, weights: bool) -> Checkpoint:
    """Open a folder, or a hub model, downloading what is missing: without `weights`, only the small files."""
    path = Path(model).expanduser()
    if not path.is_dir():
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "*.jinja", "encoding/tests/*", *(["*.safetensors"] if weights else [])]
        path = Path(snapshot_download(model, allow_patterns=patterns))
    return Checkpoint(path, json.loads((path / "config.json").read_bytes()))
