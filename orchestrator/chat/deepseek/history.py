"""Puts a conversation's messages into the order that the format needs, and loses none of them."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from orchestrator.chat.conversation import Message, ToolCall
from orchestrator.chat.deepseek.profiles import Profile

NO_RESULT = Message("tool", "[no result]")


class Parameter(NamedTuple):
    name: str
    value: str
    is_string: bool


def arrange(messages: Sequence[Message], profile: Profile) -> list[Message]:
    """The messages, with tool results in the order of their calls."""
    if not profile.reminder:
        messages = [replace(m, role="system") if m.role == "latest_reminder" else m for m in messages]
    arranged: list[Message] = []
    calls: list[ToolCall] = []
    for answers, group in groupby(messages, key=lambda message: message.role == "assistant"):
        span = [message for message in group if message.content or message.role != "system"]
        if answers:
            calls = [call for message in span for call in message.calls]
            arranged += span
            continue
        if not profile.results_as_user:
            span.sort(key=lambda message: message.role != "tool")
        results = _in_call_order([message for message in span if message.role == "tool"], calls)
        for message in span:
            arranged += next(results) if message.role == "tool" else [message]
    return arranged


def _in_call_order(results: Sequence[Message], calls: Sequence[ToolCall]) -> Iterator[list[Message]]:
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


def parameters(arguments: str) -> list[Parameter]:
    """A past call's parameters. Arguments that are not a JSON object are kept whole, as one string."""
    try:
        value = json.loads(arguments.strip() or "{}")
        if isinstance(value, str):
            # Some gateways encode the arguments twice.
            value = json.loads(value)
        if value is None:
            return []
        if isinstance(value, dict):
            return [_parameter(name, item) for name, item in value.items()]
    except (ValueError, RecursionError):
        pass
    return [Parameter("arguments", arguments, is_string=True)]


def _parameter(name: str, value: object) -> Parameter:
    if isinstance(value, str):
        return Parameter(name, value, is_string=True)
    return Parameter(name, json.dumps(value, ensure_ascii=False, allow_nan=False), is_string=False)
