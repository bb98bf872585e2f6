"""The items of a history in Responses, and the turns that they make."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from orchestrator.api.requests.content import PART_SEPARATOR, OutputFormat, text_of
from orchestrator.api.requests.parts import AnyObject, Content, left_out
from orchestrator.api.requests.responses_tools import TOOL_SEARCH, AnyTool, ResponsesTools, Toolbox, flat_name
from orchestrator.api.requests.system import system_text
from orchestrator.api.requests.tools import arguments_text, custom_call, tool_result
from orchestrator.api.requests.validation import UNSUPPORTED_VALUE, Array, Maybe, OneOf, invalid, unsupported
from orchestrator.chat.conversation import EffortName, Message, ToolCall

_PACKED = "baton-1."
# Leaving one of these out would change what the request means.
_CURES = {
    "item_reference": "Nothing is stored here. Set `store: false`, so that your client sends whole items",
    "compaction_trigger": "Ask the model for a summary instead",
}


class MessageItem(TypedDict):
    type: Annotated[Literal["message", "", None], Field(default="message")]
    role: Literal["user", "assistant", "system", "developer"]
    content: Maybe[Content]


class AgentMessageItem(TypedDict):
    """What one of codex's agents tells another."""

    type: Literal["agent_message"]
    content: Maybe[Content]


class ReasoningText(TypedDict):
    text: Maybe[str]


class ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    content: Maybe[Array[ReasoningText]]
    summary: Maybe[Array[ReasoningText]]
    encrypted_content: Maybe[str]


class CallItem(TypedDict):
    type: Literal["function_call"]
    call_id: Maybe[str]
    namespace: Maybe[str]
    name: str
    arguments: Maybe[Any]


class CustomCallItem(TypedDict):
    type: Literal["custom_tool_call"]
    call_id: Maybe[str]
    namespace: Maybe[str]
    name: str
    input: Maybe[str]


class CallOutputItem(TypedDict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Maybe[str]
    output: Maybe[Content]


class SearchCallItem(TypedDict):
    """It has a `call_id` only if the client ran the search."""

    type: Literal["tool_search_call"]
    call_id: Maybe[str]
    arguments: Maybe[Any]


class AddedToolsItem(TypedDict):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: Maybe[str]
    tools: Maybe[ResponsesTools]


class NewReasoning(TypedDict):
    effort: Maybe[EffortName]


class NewText(TypedDict):
    format: Maybe[OutputFormat]


class UpdateItem(TypedDict):
    """Replaces the request's own settings."""

    type: Literal["configuration_update"]
    reasoning: Maybe[NewReasoning]
    text: Maybe[NewText]
    tools: Annotated[
        None, unsupported({}, "is not supported. Change the request's `tools`"), Field(default=None)
    ]


Item = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | CallOutputItem
    | SearchCallItem
    | AddedToolsItem
    | UpdateItem
)


def _without_directives(sent: Any) -> Any:
    for index, item in enumerate(sent if type(sent) is list else ()):
        if type(item) is dict:
            # A reference needs no type.
            kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "")
            if type(kind) is str and kind in _CURES:
                problem = f"is {kind!r}, which is not supported. {_CURES[kind]}"
                raise invalid(f"input[{index}].type", problem, UNSUPPORTED_VALUE)
    return sent


Items = Annotated[
    str | Array[Annotated[Item, OneOf("type", other=AnyObject)]],
    OneOf(),
    BeforeValidator(_without_directives),
]
"""An item of any other type keeps only that type."""


def pack_reasoning(text: str) -> str:
    """An item's `encrypted_content`. It is only encoded, since the item also has the text in the clear."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def added_tools(items: Iterable[Item]) -> Iterator[AnyTool]:
    for item in items:
        if item["type"] == "additional_tools" or item["type"] == "tool_search_output":
            yield from item["tools"] or ()


def updated(items: Iterable[Item], effort: EffortName, form: OutputFormat) -> tuple[EffortName, OutputFormat]:
    for item in items:
        if item["type"] == "configuration_update":
            effort = (item["reasoning"]["effort"] if item["reasoning"] else None) or effort
            form = (item["text"]["format"] if item["text"] else None) or form
    return effort, form


@dataclass
class _AssistantTurn:
    """This API spreads one over several items."""

    thoughts: list[str] = field(default_factory=list)
    hosted_calls: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def end(self) -> Iterator[Message]:
        texts = self.hosted_calls + self.texts
        if self.thoughts or texts or self.calls:
            reasoning = PART_SEPARATOR.join(self.thoughts) if self.thoughts else None
            yield Message("assistant", PART_SEPARATOR.join(texts), reasoning, self.calls)
            self.thoughts, self.hosted_calls, self.texts, self.calls = [], [], [], []


def history(items: Iterable[Item]) -> Iterator[Message]:
    turn = _AssistantTurn()
    for item in items:
        if item["type"] == "reasoning":
            if turn.texts or turn.calls:
                yield from turn.end()
            turn.thoughts += _thoughts(item)
        elif item["type"] == "function_call":
            name = flat_name(item["namespace"], item["name"])
            turn.calls.append(ToolCall(item["call_id"] or "", name, arguments_text(item["arguments"])))
        elif item["type"] == "custom_tool_call":
            turn.calls.append(
                custom_call(item["call_id"], flat_name(item["namespace"], item["name"]), item["input"])
            )
        elif item["type"] == "tool_search_call" and item["call_id"]:
            turn.calls.append(ToolCall(item["call_id"], TOOL_SEARCH, arguments_text(item["arguments"])))
        elif item["type"] == "tool_search_output" and item["call_id"]:
            yield from turn.end()
            found = Toolbox(item["tools"] or (), ()).tools
            yield tool_result(item["call_id"], "\n".join(tool.name for tool in found))
        elif _is_answer(item):
            if turn.texts and not turn.calls:
                yield from turn.end()
            turn.texts.append(text_of(item["content"]))
        elif (kind := item["type"] or "").endswith("_call"):
            (turn.texts or turn.hosted_calls).append(left_out(kind))
        elif kind not in ("additional_tools", "tool_search_output", "configuration_update"):
            yield from turn.end()
            yield _given(item)
    yield from turn.end()


def _is_answer(item: Item) -> TypeGuard[MessageItem]:
    return item.get("role") == "assistant"


def _given(item: Any) -> Message:
    """An item that the model did not write."""
    if "output" in item:
        return tool_result(item["call_id"], text_of(item["output"]))
    if item.get("role") in ("system", "developer"):
        return Message("system", system_text(item["content"]))
    return Message("user", text_of(item["content"]) if "content" in item else left_out(item["type"]))


def _thoughts(item: ReasoningItem) -> list[str]:
    """Only its own provider can read any other `encrypted_content`, so that is passed over."""
    packed = item["encrypted_content"] or ""
    if not item["content"] and packed.startswith(_PACKED):
        with suppress(ValueError):
            return [base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()]
    return [part["text"] or "" for part in item["content"] or item["summary"] or ()]
