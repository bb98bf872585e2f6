"""Gives all replicas of an application one commit of a hub model, whenever and wherever they start."""

import json
import re

from orchestrator.cluster.ray_internals import KeyValueStore
from orchestrator.config.settings import Config
from workers.checkpoint.files import locate

_STORE = KeyValueStore("baton-revisions")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def with_commit(config: Config, application: str) -> Config:
    """The first replica to ask decides what a branch or tag means. Blocks. Raises `CheckpointError`."""
    if _COMMIT.fullmatch(config.revision or ""):
        return config
    key = json.dumps([application, config.model, config.revision])
    if _STORE.get(key) is None:
        if (commit := locate(config.model, config.revision, weights=False).commit) is None:
            return config
        _STORE.put(key, commit, overwrite=False)
    return config.model_copy(update={"revision": _STORE.get(key)})


def model_key(config: Config) -> str:
    """Replicas work together only if this is the same, as it is not while one revision replaces another."""
    return f"{config.model}@{config.revision}" if config.revision else config.model
