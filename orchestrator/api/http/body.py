"""Reads a request's body, within the limits of size, time and depth."""

import asyncio
import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from orchestrator.api.errors import ApiError
from orchestrator.api.http.values import check_values
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.tokenizing import well_formed

SILENCE_SECONDS = 30
UPLOAD_SECONDS = 300
_BYTES_PER_VALUE = 64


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


def parse_json(raw: bytes, max_depth: int = ApiSettings.max_json_depth) -> dict[str, Any]:
    """A JSON object whose numbers are finite and whose strings are well formed. Raises `InvalidRequest`."""
    return parse_and_size(raw, max_depth)[0]


def parse_and_size(raw: bytes, max_depth: int) -> tuple[dict[str, Any], int]:
    """As `parse_json`, with about the bytes of memory that the object takes."""
    try:
        check_values(raw)
        body = json.loads(raw)
        size = _check_and_repair([body], max_depth + 1)
    except RecursionError:
        raise InvalidRequest(
            f"The body nests deeper than the limit of {max_depth} levels. Flatten it."
        ) from None
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return body, size


def _check_and_repair(root: list[Any], max_depth: int) -> int:
    """Returns the size. Raises `RecursionError` past `max_depth`, as the parser does past its own.

    In Python, since one call to C over a whole body would keep the GIL from the event loop.
    """
    level: list[Any] = [root]
    size = 0
    for _ in range(max_depth):
        below = []
        for parent in level:
            size += _BYTES_PER_VALUE * len(parent)
            if type(parent) is dict:
                keys = "".join(parent)
                size += sys.getsizeof(keys)
                if not keys.isascii():
                    repaired = {well_formed(key): child for key, child in parent.items()}
                    parent.clear()
                    parent.update(repaired)
            for key, child in parent.items() if type(parent) is dict else enumerate(parent):
                if (kind := type(child)) is int:
                    continue
                if kind is str:
                    size += sys.getsizeof(child)
                    if not child.isascii():
                        parent[key] = well_formed(child)
                elif kind is dict or kind is list:
                    below.append(child)
                elif kind is float and not math.isfinite(child):
                    raise ValueError("it has NaN, or a number that is out of range")
        if not (level := below):
            return size
    raise RecursionError
