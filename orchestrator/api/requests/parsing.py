"""Parses a request's JSON, within the limits of values and depth."""

import json
import math
import sys
from typing import Any

from orchestrator.api.requests.values import check_values
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.tokenizing import well_formed

_BYTES_PER_VALUE = 64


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
