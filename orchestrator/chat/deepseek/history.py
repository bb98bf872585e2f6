"""Puts a conversation's messages into the order that the format needs, and loses none of them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from orchestrator.chat.conversation import Message, ToolCall
from orchestrator.chat.deepseek.profiles import Profile
from orchestrator.chat.past_calls import arguments_object, in_call_order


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
        results = in_call_order([message for message in span if message.role == "tool"], calls)
        for message in span:
            arranged += next(results) if message.role == "tool" else [message]
    return arranged


def parameters(arguments: str) -> list[Parameter]:
    """A past call's parameters. Arguments that are not a JSON object are kept whole, as one string."""
    try:
        return [_parameter(name, item) for name, item in arguments_object(arguments).items()]
    except RecursionError:
        return [Parameter("arguments", arguments, is_string=True)]


def _parameter(name: str, value: object) -> Parameter:
    if isinstance(value, str):
        return Parameter(name, value, is_string=True)
    return Parameter(name, json.dumps(value, ensure_ascii=False), is_string=False)
