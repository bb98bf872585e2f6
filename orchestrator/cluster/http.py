"""uvicorn on a router's event loop."""

import asyncio

import uvicorn
from starlette.types import ASGIApp

from orchestrator.cluster.preflight import listen

KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep an idle connection, so that they are the ones to close it."""


class HttpServer:
    def __init__(self, app: ASGIApp, host: str, port: int, drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=round(drain_seconds),
        )
        self._server = uvicorn.Server(config)
        self._task = asyncio.create_task(self._server.serve([listen(host, port, shared=True)]))

    def check_health(self) -> None:
        if self._task.done():
            raise RuntimeError("The HTTP server has stopped.") from self._task.exception()

    async def stop(self) -> None:
        """Refuse new connections, and let running requests finish."""
        self._server.should_exit = True
        await self._task


def url_of(host: str, port: int, node: str) -> str:
    """The URL of a server that listens on `host`, on the node whose address is `node`."""
    host = node if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
