"""uvicorn's HTTP connection, with the limits that it lacks: on headers, pipelining and silent clients."""

import asyncio
import socket
import time
import weakref
from collections.abc import Iterable
from functools import partial

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from orchestrator.api.http.sender import WRITE_NOW

KEEP_ALIVE_SECONDS = 75
"""For the headers of the next request to be complete. Longer than clients and load balancers keep an idle
connection, so that they are the ones to close it."""
UNREAD_SECONDS = 60
"""For a client to take any of a reply that no longer fits the socket's buffers."""
MAX_IDLE_CONNECTIONS = 4096
MAX_HEADER_BYTES = 64 * 1024
MAX_HEADERS = 256
MAX_PIPELINED = 16
_KERNEL_UNSENT_BYTES = 16 * 1024
"""A client's reading shows only when the kernel takes more. Left alone, it holds megabytes, and takes no
more until a third of them has gone."""


class HttpConnection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES
        )
        self.active_at = time.monotonic()
        self._header_bytes = 0
        self._unsent = 0
        self._unanswered: list[RequestResponseCycle] = []

    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn tells only the last of pipelined requests, while the first is the one being served.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # Until the parser finds the headers' end, or a body, in it.
        super().data_received(data)
        too_large = self._header_bytes > MAX_HEADER_BYTES or len(self.headers or ()) > MAX_HEADERS
        if too_large and not self.transport.is_closing():
            self.send_400_response(
                f"The headers are over the limit of {MAX_HEADERS} lines or {MAX_HEADER_BYTES} bytes."
            )

    def on_headers_complete(self) -> None:
        if len(self._unanswered) > MAX_PIPELINED:
            raise ValueError("too many pipelined requests")  # uvicorn answers 400, and closes.
        self._header_bytes = 0
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        # Weakly, since the cycle holds the scope.
        self.scope["extensions"] = {WRITE_NOW: {"write": partial(_write_now, weakref.ref(self.cycle))}}

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self.active_at = time.monotonic()
        del self._unanswered[0]
        super().on_response_complete()

    def resume_writing(self) -> None:
        self.active_at = time.monotonic()  # The buffer may be refilled to the very size that it had.
        super().resume_writing()

    @property
    def idle(self) -> bool:
        return not self._unanswered and not self._unsent

    def overdue(self, now: float) -> bool:
        """Call it regularly: it notes what the client has read since the last call."""
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._unsent:
            self.active_at, self._unsent = now, unsent
        if unsent:
            return now - self.active_at > UNREAD_SECONDS
        return self.idle and now - self.active_at > KEEP_ALIVE_SECONDS


def _write_now(request: weakref.ref[RequestResponseCycle], data: bytes) -> bool:
    """As uvicorn's `send` for a chunk that is not the last, if that would not wait."""
    cycle = request()
    if not cycle or not cycle.chunked_encoding or cycle.flow.write_paused:
        return False
    if cycle.disconnected or cycle.response_complete:
        return False
    cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
    return True


def close_overdue(connections: Iterable[HttpConnection]) -> None:
    """Also closes the longest idle ones, if too many are. A plain close would wait for the client to read."""
    now, idle = time.monotonic(), []
    for connection in list(connections):
        if connection.overdue(now):
            connection.transport.abort()
        elif connection.idle:
            idle.append(connection)
    for connection in sorted(idle, key=lambda each: each.active_at)[:-MAX_IDLE_CONNECTIONS]:
        connection.transport.abort()
