"""Connects a router's scaler to Ray's head: to its dashboard, and to its store for the planner's notes."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray._private import ray_constants
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.experimental import internal_kv

from orchestrator.config.settings import Config
from orchestrator.operations.dashboard import Dashboard
from orchestrator.operations.planner import Targets
from orchestrator.operations.scaler import NOTE_KEYS, Scaler

_NAMESPACE = b"baton-planner"


def make_scaler(config: Config, gpus: float) -> Scaler:
    """For the application of the calling replica, whose workers take `gpus` each."""
    targets = None
    if config.planner_gpus:
        workers = int(config.planner_gpus / (gpus or 1))
        targets = Targets(config.target_first_token_seconds, config.target_token_gap_seconds, workers)
    return Scaler(Dashboard(serve.get_replica_context().app_name, _locate_dashboard), _HeadNotes(), targets)


def reset_planner() -> None:
    """The notes outlive an application. Those of an earlier one would put the next one's planner on hold."""
    for key in NOTE_KEYS:
        internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


async def _locate_dashboard() -> tuple[str | None, Mapping[str, str]]:
    key, namespace = ray_constants.DASHBOARD_ADDRESS, ray_constants.KV_NAMESPACE_DASHBOARD
    address = await asyncio.to_thread(internal_kv._internal_kv_get, key, namespace=namespace)
    return address.decode() if address else None, get_auth_headers_if_auth_enabled({})


class _HeadNotes:
    """Implements `Notes` in Ray's key-value store."""

    async def get(self, key: str) -> Any:
        return json.loads(
            await asyncio.to_thread(internal_kv._internal_kv_get, key, namespace=_NAMESPACE) or "null"
        )

    async def put(self, key: str, value: Any) -> None:
        await asyncio.to_thread(internal_kv._internal_kv_put, key, json.dumps(value), namespace=_NAMESPACE)
