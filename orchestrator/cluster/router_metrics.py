"""The metrics of the routers that share a port. A scraper reaches any one of them, which answers for all."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import closing

from prometheus_client import REGISTRY, Metric, generate_latest
from prometheus_client.registry import Collector

from orchestrator.routing.metrics import merge_expositions
from transfer.handoff.metrics import labelled

_TIMEOUT_SECONDS = 3.0


class RouterMetrics(Collector):
    """Each sample has its router's label, so one that restarts or is late disturbs no other's series."""

    def __init__(self, router: str, registry: Collector = REGISTRY) -> None:
        self.ports: Collection[int] = ()
        """Where the routers on this one's endpoint listen for one another."""
        self._router = router
        self._registry = registry
        self._port = 0

    async def listen(self) -> int:
        """Returns the port, on loopback. It gives what /metrics gives to anyone, and reads nothing."""
        self._server = await asyncio.start_server(self._send, "127.0.0.1", 0)
        self._port = int(self._server.sockets[0].getsockname()[1])
        return self._port

    def close(self) -> None:
        self._server.close()

    def collect(self) -> Iterable[Metric]:
        return labelled(self._registry.collect(), {"router": self._router})

    async def page(self) -> bytes:
        others = await asyncio.gather(*map(_fetch, set(self.ports) - {self._port}))
        return merge_expositions(text.decode() for text in (generate_latest(self), *others)).encode()

    def _send(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(generate_latest(self) + b"\0")
        writer.close()


async def _fetch(port: int) -> bytes:
    """All of a router's text, or none of it."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
            with closing(writer):
                return (await reader.readuntil(b"\0"))[:-1]
    except (OSError, asyncio.IncompleteReadError):
        return b""
