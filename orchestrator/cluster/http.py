"""uvicorn on a router's event loop."""

import asyncio
import gc
import math
from typing import cast

import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from orchestrator.api.endpoints import Service
from orchestrator.cluster.http_connection import KEEP_ALIVE_SECONDS, HttpConnection, close_overdue
from orchestrator.cluster.preflight import listen

_CHECK_SECONDS = 1.0
_LAST_WRITE_SECONDS = 1.0
"""After a drain, for the clients to take their errors."""


class HttpServer:
    def __init__(self, app: FastAPI, host: str, port: int, drain_seconds: float) -> None:
        self.app = app
        """For the next request, on any connection. Another must be made to replace this one."""
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(drain_seconds + 2 * _LAST_WRITE_SECONDS),
        )
        self._service: Service = app.state.service
        self._service.compiler.start()
        self._drain_seconds = drain_seconds
        self._server = uvicorn.Server(config)
        self._connections = cast(set[HttpConnection], self._server.server_state.connections)
        self._task = asyncio.create_task(self._server.serve([listen(host, port, shared=True)]))
        self._keys = asyncio.create_task(self._service.keyring.follow())
        self._checker = asyncio.create_task(self._check_connections())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    def check_health(self) -> None:
        if self._task.done():
            raise RuntimeError("The HTTP server has stopped.") from self._task.exception()

    async def stop(self) -> None:
        """Refuse new connections, and let running requests finish. Those that outlast the drain get a 503."""
        self._server.should_exit = True
        await asyncio.wait([self._task], timeout=self._drain_seconds)
        self._service.open_requests.stop()
        await asyncio.wait([self._task], timeout=_LAST_WRITE_SECONDS)
        for connection in list(self._connections):
            connection.transport.abort()
        self._checker.cancel()
        self._keys.cancel()
        await asyncio.to_thread(self._service.compiler.close)
        await self._task

    async def _check_connections(self) -> None:
        while not self._task.done():
            close_overdue(self._connections)
            await asyncio.sleep(_CHECK_SECONDS)


def collect_less_often() -> None:
    """For a router's process, after its imports and before it makes an app, which it may have to free.

    Each step makes a few objects for each stream, which die by the next. With Python's threshold they would
    start a collection and outlive it, and so bring on full passes over all that the imports have made.
    """
    gc.freeze()
    gc.set_threshold(10_000)


def url_of(host: str, port: int, node: str) -> str:
    """The URL of a server that listens on `host`, on the node whose address is `node`."""
    host = node if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
