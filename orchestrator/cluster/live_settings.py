"""Carries changes of the live settings to every replica of an application, through Ray's head."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from orchestrator.cluster.ray_internals import KeyValueStore
from orchestrator.config.live import LIVE, with_changes
from orchestrator.config.settings import Config

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
_STORE = KeyValueStore("baton-settings")


def publish(application: str, changes: Mapping[str, Any]) -> None:
    """All that differs from the settings with which the application was deployed. Blocks."""
    _STORE.put(application, json.dumps(changes))


class LiveSettings:
    def __init__(self, application: str, deployed: Config) -> None:
        self.deployed = self.current = deployed
        self._application = application
        self._seen: str | None = None

    async def start(self) -> Config:
        """The settings to start with."""
        await self._refresh(None)
        return self.current

    async def follow(self, apply: Callable[[Config], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._refresh(apply)

    async def _refresh(self, apply: Callable[[Config], Awaitable[None]] | None) -> None:
        try:
            text = await asyncio.to_thread(_STORE.get, self._application)
            if text == self._seen:
                return
            self._seen = text
            wanted = with_changes(self.deployed, json.loads(text or "{}"))
            changed = sorted(key for key in LIVE if getattr(wanted, key) != getattr(self.current, key))
            if changed and apply:
                await apply(wanted)
                log.info("Changed %s", ", ".join(f"{key} to {getattr(wanted, key)!r}" for key in changed))
            self.current = wanted
        except Exception as error:
            log.warning("Keeping the last settings: %r", error)
