"""KubeRay moves the Service to a new cluster once Serve calls its replicas running. A router therefore
ends its start only when it can answer, and Kubernetes has seen that."""

import asyncio
import time
from collections.abc import Callable

PROBE_SECONDS = 3.0
"""For the pod's readiness probe, which runs each second, to pass and be reported."""
_POLL_SECONDS = 0.25


async def wait_until_routable(ready: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            raise TimeoutError(f"no decode worker was ready in {seconds:g} s; see the workers' pods and logs")
        await asyncio.sleep(_POLL_SECONDS)
    await asyncio.sleep(PROBE_SECONDS)
