"""Reads a request's body, within the limits of size and depth."""

import json
from typing import Any

from starlette.requests import Request

from orchestrator.api.errors import ApiError
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.tokenizing import well_formed


async def read_body(request: Request, max_bytes: int) -> bytes:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Content-Encoding is not supported. Send the body uncompressed.")
    too_large = ApiError(
        413, f"The body is over the limit of {max_bytes} bytes. Send less.", code="request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


def parse_json(raw: bytes, max_depth: int = ApiSettings.max_json_depth) -> dict[str, Any]:
    """A JSON object whose numbers are finite and whose strings are well formed. Raises `InvalidRequest`."""
    too_deep = InvalidRequest(f"The body nests deeper than the limit of {max_depth} levels. Flatten it.")
    try:
        body = json.loads(raw)
        if _deeper_than(body, max_depth):
            raise too_deep
        # Writing it out again finds NaN, overflowed floats and lone surrogates at C's speed.
        text = json.dumps(body, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    repaired = well_formed(text)
    return body if repaired == text else dict(json.loads(repaired))


def _deeper_than(value: Any, depth: int) -> bool:
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True
