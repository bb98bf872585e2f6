"""The Ray dashboard's API, through which every change of a pool's size goes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import aiohttp

ROLES = ("prefill", "decode")
_TIMEOUT = aiohttp.ClientTimeout(total=60)


class DashboardError(Exception):
    """The dashboard is off, out of reach, or refused."""


class Size(NamedTuple):
    target: int
    ready: int


Locate = Callable[[], Awaitable[tuple[str | None, Mapping[str, str]]]]
"""Gives the dashboard's HOST:PORT, which moves with Ray's head, and the headers that it demands."""


class Dashboard:
    def __init__(self, application: str, locate: Locate) -> None:
        self._application = application
        self._locate = locate

    async def sizes(self) -> dict[str, Size]:
        """Of the pools that the application has."""
        applications = (await self._call("GET", "/api/serve/applications/"))["applications"]
        if self._application not in applications:
            raise DashboardError(f"Ray's dashboard lists no application named {self._application}.")
        deployments = applications[self._application]["deployments"]
        return {
            role: Size(pool["target_num_replicas"], sum(r["state"] == "RUNNING" for r in pool["replicas"]))
            for role in ROLES
            if (pool := deployments.get(role))
        }

    async def scale(self, role: str, workers: int) -> None:
        path = f"/api/v1/applications/{self._application}/deployments/{role}/scale"
        await self._call("POST", path, {"target_num_replicas": workers})

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        address, headers = await self._locate()
        if not address:
            raise DashboardError("This Ray runs without its dashboard, which scaling needs.")
        url = f"http://{address}{path}"
        try:
            async with aiohttp.request(method, url, json=body, headers=headers, timeout=_TIMEOUT) as reply:
                if reply.status != 200:
                    raise DashboardError(f"Ray's dashboard answered {reply.status}: {await reply.text()}")
                return await reply.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise DashboardError(f"Ray's dashboard at {address} does not answer: {error!r}") from None
