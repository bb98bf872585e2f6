"""Makes the calls and results of an irregular history fit for any prompt, and loses none of them."""

import json
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.chat.conversation import Message, ToolCall

NO_RESULT = Message("tool", "[no result]")


def in_call_order(results: Sequence[Message], calls: Sequence[ToolCall]) -> Iterator[list[Message]]:
    """Each result, after a `NO_RESULT` for each call that it would otherwise seem to answer.

    A prompt holds no ids: the model pairs calls and results by position alone.
    """
    waiting: defaultdict[str, deque[int]] = defaultdict(deque)
    for position, call in enumerate(calls):
        waiting[call.id].append(position)
    placed: dict[int, Message] = {}
    unnamed: deque[Message] = deque()
    strays: list[Message] = []
    for result in results:
        if result.call_id and waiting[result.call_id]:
            placed[waiting[result.call_id].popleft()] = result
        elif not result.call_id or waiting[""]:
            unnamed.append(result)
        else:
            strays.append(result)
    gap: list[Message] = []
    for position in range(len(calls)):
        if position in placed or unnamed:
            yield [*gap, placed.get(position) or unnamed.popleft()]
            gap = []
        else:
            gap.append(NO_RESULT)
    # If no id matches at all, a gateway has rewritten them, and the order of arrival is the best guide.
    gap = gap if placed else []
    for result in (*unnamed, *strays):
        yield [*gap, result]
        gap = []


def arguments_object(arguments: str) -> dict[str, Any]:
    """A past call's arguments. Those that are not a JSON object are kept whole, as one string."""
    try:
        value = _DECODER.decode(arguments.strip() or "{}")
        if isinstance(value, str):
            # Some gateways encode the arguments twice.
            value = _DECODER.decode(value)
        if value is None or isinstance(value, dict):
            return value or {}
    except (ValueError, RecursionError):
        pass
    return {"arguments": arguments}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"JSON cannot hold {number}")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
