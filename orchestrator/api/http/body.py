"""Reads a request's body, within the limits of size and time."""

import asyncio
import time
from collections.abc import Callable

from starlette.requests import Request

from orchestrator.api.errors import ApiError

SILENCE_SECONDS = 30
UPLOAD_SECONDS = 300


async def read_body(
    request: Request, max_bytes: int, on_size: Callable[[int], None] = lambda _: None
) -> bytes:
    """`on_size` is told how many bytes have come, and may raise."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Content-Encoding is not supported. Send the body uncompressed.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    body, deadline = bytearray(), time.monotonic() + UPLOAD_SECONDS
    try:
        on_size(0)
        async with asyncio.timeout(SILENCE_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise _too_large(max_bytes)
                on_size(len(body))
                wait = min(SILENCE_SECONDS, deadline - time.monotonic())
                timeout.reschedule(asyncio.get_running_loop().time() + wait)
        return bytes(body)
    except TimeoutError:
        message = (
            f"The body stopped after {len(body)} bytes. Send all of it within {UPLOAD_SECONDS} seconds, "
            f"with no pause of {SILENCE_SECONDS}."
        )
        raise ApiError(408, message, code="request_timeout") from None
    finally:
        body.clear()  # An error's traceback holds this frame.


def _too_large(max_bytes: int) -> ApiError:
    message = f"The body is over the limit of {max_bytes} bytes. Send less."
    return ApiError(413, message, code="request_too_large")
