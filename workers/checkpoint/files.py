"""Finds a model's files and reads its config. No torch."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from workers.permissions import exposure

_SMALL_FILES = ["*.json", "*.jinja", "encoding/*"]
_WEIGHT_FILES = ["model*.safetensors"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_INDEX = "model.safetensors.index.json"


class CheckpointError(Exception):
    """The model cannot be served. The message is one line that says why and what to do."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: dict[str, Any]
    hub_name: str | None = None

    @property
    def name(self) -> str:
        return self.hub_name or str(self.path)

    @property
    def commit(self) -> str | None:
        """Of a hub model, whose cache names each snapshot's folder so."""
        return self.path.name if self.hub_name else None

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def max_length(self) -> int:
        """The context. YaRN extends it, unless `max_position_embeddings` counts the extension already."""
        stated = self._count("max_position_embeddings")
        rope = self._setting("rope_scaling") or self._setting("rope_parameters") or {}
        original, factor = rope.get("original_max_position_embeddings"), rope.get("factor")
        if (rope.get("rope_type") or rope.get("type")) != "yarn" or not (original and factor):
            return stated
        # Qwen3 states a little more than it was trained on: 40,960 against 32,768.
        return max(stated, int(original * factor)) if stated < 2 * original else stated

    @property
    def context_override(self) -> dict[str, Any]:
        """What the config must say for an engine that takes `max_position_embeddings` as the context."""
        key = "max_position_embeddings"
        if self._setting(key) is None or self.max_length == self._setting(key):
            return {}
        return {key: self.max_length} if key in self.config else {"text_config": {key: self.max_length}}

    @property
    def vocab_size(self) -> int:
        return self._count("vocab_size")

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._optional("tokenizer_config.json")

    @property
    def named_tokens(self) -> dict[str, str]:
        """The text of `bos_token`, `eos_token` and their like."""
        configs = self._optional("special_tokens_map.json"), self.tokenizer_config
        return {
            key: text
            for config in configs
            for key, value in config.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The end-of-sequence ids of the model's config, its generation config and its tokenizer."""
        generation = self._optional("generation_config.json")
        found = [self._setting("eos_token_id"), generation.get("eos_token_id"), self._tokenizer_eos()]
        ids = [i for item in found if item is not None for i in (item if isinstance(item, list) else [item])]
        return tuple(dict.fromkeys(ids))

    @property
    def weight_files(self) -> list[Path]:
        """The files that should hold the weights, whether or not they are there."""
        single, shards = self.path / "model.safetensors", self._index().get("weight_map")
        if single.exists() or not shards:
            return [single]
        return [self.path / name for name in sorted(set(shards.values()))]

    @property
    def weight_bytes(self) -> int:
        """As stored. Before a download, only the index of a sharded model tells."""
        present = sum(file.stat().st_size for file in self.weight_files if file.exists())
        return max(present, int((self._index().get("metadata") or {}).get("total_size") or 0))

    def _index(self) -> dict[str, Any]:
        return self._optional(_INDEX)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name) if (self.path / name).exists() else {}

    def _tokenizer_eos(self) -> int | None:
        """Fine-tunes often name their end of turn here alone."""
        if (text := self.named_tokens.get("eos_token")) is None:
            return None
        added = self._optional("tokenizer.json").get("added_tokens") or ()
        return next((token["id"] for token in added if token["content"] == text), None)

    def _setting(self, key: str) -> Any:
        value = self.config.get(key)
        return (self.config.get("text_config") or {}).get(key) if value is None else value

    def _count(self, key: str) -> int:
        value = self._setting(key)
        if not isinstance(value, int) or value < 1:
            raise CheckpointError(
                f"{self.name} needs a positive whole number for {key}; set it in config.json"
            )
        return value


def locate(model: str, revision: str | None = None, *, weights: bool) -> Checkpoint:
    """Open a folder, or a hub model, downloading what is missing: without `weights`, only the small files."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if _HUB_NAME.fullmatch(model) and (reason := exposure(path)):
            raise CheckpointError(
                f"{model} could be a name on the hub, but is also a folder here that another user could "
                f"change ({reason}); start in another directory for the hub's model, "
                f"or give ./{model} or an absolute path for the folder"
            )
        if revision:
            raise CheckpointError(f"{model} is a folder, which has no revisions; remove the revision")
        checkpoint = _open(path)
    elif path.exists() or not _HUB_NAME.fullmatch(model):
        raise CheckpointError(f"{model!r} is not a folder; give a model's folder or its name on the hub")
    else:
        checkpoint = _from_hub(model, revision, weights)
    if weights:
        require_weights(checkpoint)
    return checkpoint


def _from_hub(name: str, revision: str | None, weights: bool) -> Checkpoint:
    from workers.checkpoint import hub

    patterns = _SMALL_FILES + (_WEIGHT_FILES if weights else [])
    # The cache comes first, so that a start needs no network.
    with suppress(OSError, ValueError, CheckpointError):
        cached = _open(hub.cached(name, revision, patterns), name)
        if weights:
            require_weights(cached)
        if (cached.path / "tokenizer.json").exists():
            return cached
    try:
        return _open(hub.download(name, revision, patterns), name)
    except hub.DownloadError as error:
        raise CheckpointError(str(error)) from error


def _open(path: Path, hub_name: str | None = None) -> Checkpoint:
    if not (path / "config.json").exists():
        raise CheckpointError(f"{hub_name or path} has no config.json; give a model in Hugging Face's format")
    return Checkpoint(path, read_json(path / "config.json"), hub_name)


def require_weights(checkpoint: Checkpoint) -> None:
    if missing := [file.name for file in checkpoint.weight_files if not file.exists()]:
        raise CheckpointError(f"{checkpoint.name} lacks its weights ({missing[0]}); save them as safetensors")


def require_protected_code(checkpoint: Checkpoint) -> None:
    """For trust_remote_code: transformers imports copies of the modules that the JSON files name."""
    from huggingface_hub.constants import HF_HOME

    folder, copies = checkpoint.path, Path(os.environ.get("HF_MODULES_CACHE", Path(HF_HOME, "modules")))
    for path in (folder, *folder.glob("*.json"), *folder.rglob("*.py"), copies):
        if reason := exposure(path):
            raise CheckpointError(f"another user could change the model's code in {path}: {reason}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} ({error}); correct it or download it again") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is not a JSON object; correct it or download it again")
    return content
