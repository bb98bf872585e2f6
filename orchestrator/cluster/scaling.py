"""Connects a router's scaler to Ray's head: to its dashboard, and to its store for the planner's notes."""

import asyncio
import json
from typing import Any

from ray import serve

from orchestrator.cluster.ray_internals import KeyValueStore, locate_dashboard
from orchestrator.config.settings import Config
from orchestrator.operations.dashboard import Dashboard
from orchestrator.operations.planner import Targets
from orchestrator.operations.scaler import NOTE_KEYS, Scaler

_STORE = KeyValueStore("baton-planner")


def make_scaler(config: Config, gpus: float) -> Scaler:
    """For the application of the calling replica, whose workers take `gpus` each."""
    targets = None
    if config.planner_gpus:
        workers = int(config.planner_gpus / (gpus or 1))
        targets = Targets(config.target_first_token_seconds, config.target_token_gap_seconds, workers)
    dashboard = Dashboard(serve.get_replica_context().app_name, lambda: asyncio.to_thread(locate_dashboard))
    return Scaler(dashboard, _HeadNotes(), targets)


def reset_planner() -> None:
    """The notes outlive an application. Those of an earlier one would put the next one's planner on hold."""
    for key in NOTE_KEYS:
        _STORE.delete(key)


class _HeadNotes:
    """Implements `Notes` in Ray's key-value store."""

    async def get(self, key: str) -> Any:
        return json.loads(await asyncio.to_thread(_STORE.get, key) or "null")

    async def put(self, key: str, value: Any) -> None:
        await asyncio.to_thread(_STORE.put, key, json.dumps(value))
