"""Reads the workers' outputs into a completion's choices, and streams the reply as they grow."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Scope, Send

from orchestrator.api import metrics
from orchestrator.api.completion.choice import CompletionChoice, FinishReason
from orchestrator.api.completion.monitor import ChatMonitor
from orchestrator.api.errors import ApiError
from orchestrator.api.replies.base import Reply
from orchestrator.routing.backend import OutputStream
from workers.api.request import Finish

WRITE_NOW = "baton.write_now"
"""An ASGI extension. Its `write` sends a piece of a body past the middleware, or says that it cannot now."""
_HEADERS_GRACE_SECONDS = 1.0
"""A stream's headers wait this long for its first token, so that a quick failure gets its own status."""
_MAX_TOKENS_PER_WRITE = 64
_SLICE_BYTES = 64 * 1024
_TOKENS_PER_GROWTH = 64
_BYTES_PER_TOKEN = 100
_BYTES_PER_LOGPROB = 128
_BYTES_PER_WHOLE_LOGPROB = 512
"""A whole reply is built from all of them at once."""
_KEEP_ALIVE = b": keep-alive\n\n"
_AFTER_KEEP_ALIVE = b":\n\n"
"""`vllm bench serve` strips each read, so to it a comment that came alone has not ended. This one ends it."""
_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    """The body of a streamed reply. Its headers go out with the first write."""

    def __init__(self, send: Send, headers: dict[str, str], scope: Scope | None = None) -> None:
        self._send = send
        extension = (scope or {}).get("extensions", {}).get(WRITE_NOW)
        self._write_now: Callable[[bytes], bool] = extension["write"] if extension else lambda data: False
        self._headers = _SSE_HEADERS + [(key.encode(), value.encode()) for key, value in headers.items()]
        self.begun = False
        self.written_at = time.monotonic()
        self.blocked_since: float | None = None
        """When the write began that waits for the client to read."""
        self.ended = False
        """Whether its last event has been added."""
        self._unsent: deque[bytes] = deque()
        self._offset = 0
        """How much of the first in `_unsent` has been sent."""
        self._turn: asyncio.Event | None = None
        self._after_keep_alive = False

    @property
    def held_bytes(self) -> int:
        return sum({id(piece): len(piece) for piece in self._unsent}.values())  # Events may share a piece.

    def add(self, pieces: list[bytes], *, last: bool = False) -> None:
        if self._after_keep_alive and pieces:
            pieces, self._after_keep_alive = [_AFTER_KEEP_ALIVE + pieces[0], *pieces[1:]], False
        self._unsent.extend(pieces)
        self.ended = last

    async def keep_alive(self) -> None:
        self._unsent.append(_KEEP_ALIVE)
        self._after_keep_alive = True
        await self.write()

    def write_now(self, data: bytes, now: float) -> bool:
        """The path of nearly every token. If it would have to wait, nothing is sent, and `write` must."""
        if self._unsent or self._after_keep_alive or not (self.begun and 0 < len(data) <= _SLICE_BYTES):
            return False
        if written := self._write_now(data):
            self.written_at = now
        return written

    async def write(self, data: bytes = b"") -> None:
        """Send all that was added, and `data`. What a cancelled write has not sent goes with the next."""
        unsent = self._unsent
        if self._after_keep_alive and data:
            data, self._after_keep_alive = _AFTER_KEEP_ALIVE + data, False
        if data:
            unsent.append(data)
        while self.blocked_since is not None:
            self._turn = self._turn or asyncio.Event()
            await self._turn.wait()
        try:
            while unsent:
                self.written_at = self.blocked_since = time.monotonic()
                if not self.begun:
                    await self._begin()
                first, end = unsent[0], self._offset + _SLICE_BYTES
                whole = end >= len(first)
                more = not (self.ended and whole and len(unsent) == 1)
                # The server waits for room before it writes, so a cancelled call has sent nothing.
                await self._send(
                    {"type": "http.response.body", "body": first[self._offset : end], "more_body": more}
                )
                if whole:
                    unsent.popleft()
                self._offset = 0 if whole else end
        finally:
            self.blocked_since = None
            if self._turn:
                self._turn.set()
                self._turn = None

    async def _begin(self) -> None:
        self.begun = True
        try:
            await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
        except asyncio.CancelledError:
            self.begun = False
            raise


class ReplySender:
    def __init__(
        self, reply: Reply, events: EventStream, monitor: ChatMonitor, arrived_at: float, keep_alive: float
    ) -> None:
        self._reply = reply
        self._events = events
        self._monitor = monitor
        self._arrived_at = arrived_at
        self._keep_alive = keep_alive
        self._started = False
        self._unsent: list[bytes] = []

    async def run(self, streams: Sequence[OutputStream], grow: Callable[[int], None]) -> None:
        """Wait for every choice to end. Raises the first failure. Closes the streams.

        `grow` is told of the memory that the answers take as they get longer, and may raise.
        """
        pairs = zip(self._reply.completion.choices, streams, strict=True)
        readers = {asyncio.create_task(self._read(choice, stream, grow)) for choice, stream in pairs}
        watchers = {asyncio.create_task(self._keep_stream_alive())} if self._reply.streams else set()
        tasks = readers | watchers
        try:
            while readers:
                done, _ = await asyncio.wait(readers | watchers, return_when=asyncio.FIRST_COMPLETED)
                readers -= done
                for task in done:
                    task.result()
        finally:
            for stream in streams:
                stream.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def end_stream(self, error: ApiError | None = None) -> None:
        """Add the last events to the stream, for the caller to write."""
        self._start()
        self._unsent.append(self._reply.error(error) if error else self._reply.end())
        self._events.add(self._reply.pieces(b"".join(self._unsent)), last=True)
        self._unsent.clear()

    def _start(self) -> None:
        if not self._started:
            self._started = True
            if opening := self._reply.start():
                self._events.add(self._reply.pieces(opening))

    async def _read(
        self, choice: CompletionChoice, stream: OutputStream, grow: Callable[[int], None]
    ) -> None:
        reply, unsent = self._reply, self._unsent
        previous, logprobs = self._arrived_at, choice.request.sampling.logprobs
        logprob_bytes = _BYTES_PER_LOGPROB if reply.streams else _BYTES_PER_WHOLE_LOGPROB
        token_bytes = _BYTES_PER_TOKEN + (0 if logprobs is None else logprob_bytes * (2 + logprobs))
        async for output in stream:
            if output.token is None:
                invalid = output.finish is Finish.INVALID
                raise ApiError(
                    400 if invalid else 500, output.error, code=None if invalid else "server_error"
                )
            deltas = choice.take(output.token, output)
            now = time.monotonic()
            if len(choice.tokens) > 1:
                metrics.TOKENS.count_later(now - previous)
                if not len(choice.tokens) % _TOKENS_PER_GROWTH:
                    grow(_TOKENS_PER_GROWTH * token_bytes)
            else:
                _count_first_token(choice, now - previous)
                if reply.streams:
                    self._start()
                    if choice.echo:
                        await choice.echo.scored.wait()
                        unsent.append(await asyncio.to_thread(reply.echo, choice))
            previous = now
            if output.overruled:
                metrics.OVERRULED_TOKENS.inc()
            if choice.finish_reason:
                stream.close()
                self._check_answer(choice)
            if reply.streams:
                if data := reply.delta(choice, deltas):
                    unsent.append(data)
                if choice.finish_reason or not stream.backlog or len(unsent) >= _MAX_TOKENS_PER_WRITE:
                    data = b"".join(unsent)
                    unsent.clear()
                    if not self._events.write_now(data, now):
                        await self._events.write(data)
            if choice.finish_reason:
                return
        raise ApiError(500, "The answer was cut off before its end. Retry the request.", code="server_error")

    def _check_answer(self, choice: CompletionChoice) -> None:
        """A malformed answer is an error, unless a broken call or the token limit tells the caller."""
        self._monitor.check_answer(self._reply.completion, choice)
        fault = choice.fault
        if (
            fault
            and choice.finish_reason is FinishReason.MALFORMED
            and not (fault.in_call and self._reply.shows_broken(choice.parts[-1]))
        ):
            message = f"The model's answer was malformed ({fault.kind}). Retry the request."
            raise ApiError(500, message, code="server_error")

    async def _keep_stream_alive(self) -> None:
        events = self._events
        while True:
            silence = self._keep_alive if events.begun else min(self._keep_alive, _HEADERS_GRACE_SECONDS)
            wait = events.written_at + silence - time.monotonic()
            if wait > 0:
                await asyncio.sleep(wait)
            else:
                await events.keep_alive()


async def send_in_slices(response: Response, send: Send) -> None:
    """What the client has not read stays with the caller, who can give it up, and not with the socket."""
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    for start in range(0, len(response.body), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        more = end < len(response.body)
        await send({"type": "http.response.body", "body": response.body[start:end], "more_body": more})


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def _count_first_token(choice: CompletionChoice, seconds: float) -> None:
    choice.first_token_seconds = seconds
    metrics.TOKENS.count_first(seconds)
    metrics.FIRST_TOKEN.observe(seconds)
    metrics.PROMPT_TOKENS.inc(len(choice.request.prompt))
    metrics.CACHED_TOKENS.inc(choice.cached_tokens)
