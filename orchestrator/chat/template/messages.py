"""A conversation as a chat template takes it, fitted to what that template can write."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, takewhile
from typing import Any, Literal

from orchestrator.chat.conversation import Message, Tool, ToolCall, as_reminder
from orchestrator.chat.past_calls import arguments_object, in_call_order
from orchestrator.chat.template.abilities import NO_PARAMETERS, Abilities

_BLANK_LINE = "\n\n"


def template_tools(tools: Sequence[Tool], can: Abilities) -> list[dict[str, Any]] | None:
    if not tools and can.none_for_tools:
        return None
    needed = {} if can.bare_tools else {"description": "", "parameters": NO_PARAMETERS}
    functions = [{**needed, **tool.function} for tool in tools]
    return [{"type": "function", "function": f if can.null_type else _null_as_any_of(f)} for f in functions]


def _null_as_any_of(schema: Any) -> Any:
    """The same schema, with each `type` that admits null spelled as `anyOf`."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: _null_as_any_of(value) for key, value in schema.items()}
    types = given if isinstance(given := schema.get("type"), list) else [given]
    if "null" in types:
        del schema["type"]
        schema.setdefault("anyOf", [{"type": name} for name in types])
    return schema


def template_messages(
    messages: Sequence[Message], can: Abilities, *, named_ids: bool
) -> list[dict[str, Any]]:
    """With `named_ids`, each call's id is `functions.NAME:NUMBER`, which is how Kimi's models name a tool."""
    messages = [replace(m, role="system") if m.role == "latest_reminder" else m for m in messages]
    # A template that does not write ids numbers each message's calls by itself, and results must match.
    ids = _NamedIds(restart=not can.call_ids) if named_ids else None
    fitted = _with_systems(_with_results(messages, can, ids), can)
    return [_as_dict(message) for message in (fitted if can.adjacent_users else _with_users_joined(fitted))]


class _NamedIds:
    def __init__(self, *, restart: bool) -> None:
        self._numbers = None if restart else count()

    def rename(self, message: Message) -> Message:
        numbers = self._numbers or count()
        calls = [replace(call, id=f"functions.{call.name}:{next(numbers)}") for call in message.calls]
        return replace(message, calls=calls)


def _with_results(messages: Sequence[Message], can: Abilities, ids: _NamedIds | None) -> list[Message]:
    """Puts results right after their calls and in their order, since most templates write no ids."""
    arranged: list[Message] = []
    answers: list[Message] = []
    for is_answer, group in groupby(messages, key=lambda message: message.role == "assistant"):
        span = list(group)
        if is_answer:
            answers = span
            continue
        arranged += _turn(answers, [message for message in span if message.role == "tool"], can, ids)
        arranged += [message for message in span if message.role != "tool"]
        answers = []
    return [*arranged, *_turn(answers, [], can, ids)]


def _turn(
    answers: Sequence[Message], results: Sequence[Message], can: Abilities, ids: _NamedIds | None
) -> Iterator[Message]:
    calls = [call for answer in answers for call in answer.calls]
    ordered = (result for placed in in_call_order(results, calls) for result in placed)

    def results_of(calls: Sequence[ToolCall]) -> list[Message]:
        return [replace(result, call_id=call.id) for call, result in zip(calls, ordered, strict=False)]

    for answer in map(ids.rename, answers) if ids else answers:
        if can.parallel_calls or len(answer.calls) < 2:
            yield from (answer, *results_of(answer.calls))
            continue
        for call in answer.calls:
            yield from (replace(answer, calls=[call]), *results_of([call]))
            answer = Message("assistant")
    yield from ordered


def _with_systems(messages: Sequence[Message], can: Abilities) -> list[Message]:
    """Joins the system messages at the start, and moves those that still have no place into users' turns."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    rest = messages[len(leading) :]
    if len(leading) > 1 and not can.several_systems:
        leading = [_joined("system", leading)]
    if can.system and can.later_system:
        return [*leading, *rest]
    rest = [_reminder(message) if message.role == "system" else message for message in rest]
    fitted, rest = (leading, rest) if can.system else ([], [*leading, *rest])
    # One turn, since such templates often demand that roles alternate.
    for _, group in groupby(rest, key=lambda message: message.role in ("system", "user")):
        span = list(group)
        fitted += [_joined("user", span)] if any(message.role == "system" for message in span) else span
    return fitted


def _with_users_joined(messages: Sequence[Message]) -> Iterator[Message]:
    for is_user, group in groupby(messages, key=lambda message: message.role == "user"):
        span = list(group)
        yield from [_joined("user", span)] if is_user else span


def _reminder(message: Message) -> Message:
    return replace(message, content=message.content and as_reminder(message.content))


def _joined(role: Literal["system", "user"], messages: Sequence[Message]) -> Message:
    return Message(role, _BLANK_LINE.join(message.content for message in messages if message.content))


def _as_dict(message: Message) -> dict[str, Any]:
    """Templates test whether a key is there, so one with nothing to say is left out."""
    entry: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        entry["reasoning_content"] = entry["thinking"] = message.reasoning
    if message.role == "tool":
        entry["tool_call_id"] = message.call_id
    if message.calls:
        entry["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_object(call.arguments)},
            }
            for call in message.calls
        ]
    return entry
