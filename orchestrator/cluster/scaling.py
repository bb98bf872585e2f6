"""Connects a router's scaler to Ray's head: to its dashboard, and to its store for the planner's notes."""

import asyncio
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray

from orchestrator.cluster.ray_internals import KeyValueStore, locate_dashboard
from orchestrator.cluster.resources import gpu_shortage
from orchestrator.config.errors import InvalidRequest
from orchestrator.config.growth import why_no_prefill
from orchestrator.config.settings import Config
from orchestrator.operations.dashboard import Dashboard, DashboardError
from orchestrator.operations.planner import Targets
from orchestrator.operations.scaler import NOTE_KEYS, Scaler

T = TypeVar("T")

HEAD_SECONDS = 60.0
_THREADS = ThreadPoolExecutor(2, "head")
"""Its own, or a status page that keeps asking a hung head would take all those that requests need."""


def make_scaler(config: Config, application: str, gpus: Mapping[str, float], *, one_host: bool) -> Scaler:
    """For an application whose workers take so many `gpus` each, by pool. No node can join `one_host`."""

    async def check(sizes: Mapping[str, int]) -> None:
        if sizes.get("prefill") and (reason := why_no_prefill(config)):
            raise InvalidRequest(
                f"This server cannot hand off, so it can have no prefill worker: {reason}. "
                "Restart it with --prefill 1 or more (prefill.replicas in the chart)."
            )
        if one_host and (shortage := gpu_shortage(sizes, gpus, await _ask_head(ray.cluster_resources))):
            raise InvalidRequest(f"With these sizes, {shortage}.")

    dashboard = Dashboard(application, lambda: _ask_head(locate_dashboard))
    targets, needs_prefill = planner_targets(config, gpus), config.engine == "sglang" and config.prefill > 0
    return Scaler(dashboard, _HeadNotes(application), targets, check, needs_prefill=needs_prefill)


def planner_targets(config: Config, gpus: Mapping[str, float]) -> Targets | None:
    if not config.planner_gpus:
        return None
    costs = {role: each for role, each in gpus.items() if each}
    return Targets(
        config.target_first_token_seconds, config.target_token_gap_seconds, config.planner_gpus, costs
    )


def reset_planner(application: str) -> None:
    """The notes outlive an application. Those of an earlier one would put the next one's planner on hold."""
    for key in NOTE_KEYS:
        _store(application).delete(key)


async def _ask_head(call: Callable[..., T], *arguments: str) -> T:
    try:
        asked = asyncio.get_running_loop().run_in_executor(_THREADS, call, *arguments)
        return await asyncio.wait_for(asked, HEAD_SECONDS)
    except TimeoutError:
        raise DashboardError(f"Ray's head has not answered in {HEAD_SECONDS:g} s.") from None


def _store(application: str) -> KeyValueStore:
    return KeyValueStore(f"baton-planner-{application}")


class _HeadNotes:
    """Implements `Notes` in Ray's key-value store."""

    def __init__(self, application: str) -> None:
        self._store = _store(application)

    async def get(self, key: str) -> Any:
        text = await _ask_head(self._store.get, key)
        return json.loads(text or "null")

    async def put(self, key: str, value: Any) -> None:
        await _ask_head(self._store.put, key, json.dumps(value))
