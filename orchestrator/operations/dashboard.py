"""The Ray dashboard's API, through which every change of a pool's size goes."""

import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import aiohttp

ROLES = ("prefill", "decode")
_TIMEOUT = aiohttp.ClientTimeout(total=60)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"^[\w.]+(Error|Exception|Unhealthy)\b.*", re.MULTILINE)


class DashboardError(Exception):
    """The dashboard is off, out of reach, or refused."""


class NoDashboard(DashboardError):
    """It is off, which is no fault."""


class Size(NamedTuple):
    target: int
    ready: int
    starting: int = 0
    unplaced: int = 0
    """Those of the starting ones that have no process on a node yet."""
    leaving: int = 0
    failure: str = ""
    """Why the last worker that failed to start did, while the pool lacks workers."""
    failure_id: int = 0
    """Changes with each failure, also if the cause is the same."""
    given_up: bool = False
    """Serve starts no more of them."""


def cause_of_failed_start(message: str) -> str:
    """From the status message of a deployment, which holds a traceback. Empty if it tells of none."""
    if "failed to start" not in message:
        return ""
    message = _COLOUR.sub("", message).strip()
    causes = [match[0] for match in _EXCEPTION.finditer(message)]
    return causes[-1] if causes else message


def size_of(deployment: Mapping[str, Any]) -> Size:
    """From the dashboard's description of it."""
    states = Counter(replica["state"] for replica in deployment["replicas"])
    target, ready = deployment["target_num_replicas"], states["RUNNING"]
    message = deployment.get("message", "") if ready < target else ""
    failure = cause_of_failed_start(message)
    return Size(
        target,
        ready,
        starting=states["STARTING"],
        unplaced=sum(
            each["state"] == "STARTING" and not each.get("node_id") for each in deployment["replicas"]
        ),
        leaving=states["STOPPING"],
        failure=failure,
        # The message names the process.
        failure_id=zlib.crc32(message.encode()) if failure else 0,
        given_up=bool(failure) and "times in a row" in message and not states["STARTING"],
    )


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
        return {role: size_of(deployments[role]) for role in ROLES if role in deployments}

    async def scale(self, role: str, workers: int) -> None:
        path = f"/api/v1/applications/{self._application}/deployments/{role}/scale"
        await self._call("POST", path, {"target_num_replicas": workers})

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        address, headers = await self._locate()
        if not address:
            raise NoDashboard("This Ray runs without its dashboard, which scaling needs.")
        url = f"http://{address}{path}"
        try:
            async with aiohttp.request(method, url, json=body, headers=headers, timeout=_TIMEOUT) as reply:
                if reply.status != 200:
                    raise DashboardError(f"Ray's dashboard answered {reply.status}: {await reply.text()}")
                return await reply.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "timed out"
            raise DashboardError(f"Ray's dashboard at {address} does not answer ({cause}).") from None
