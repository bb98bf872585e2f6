"""What the chat APIs spell alike about tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.api.requests.validation import Verbatim, invalid
from orchestrator.chat.conversation import Tool, ToolChoice

MAX_TOOLS = 1024
# Given an option, `json.dumps` builds an encoder for each of a history's calls.
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)

ToolMode = Literal["auto", "none", "required", ""]


class Function(Verbatim):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    strict: bool = False

    def to_tool(self, keys: Mapping[str, str] | None = None) -> Tool:
        """`keys` maps the API's own keys to OpenAI's and drops the rest. The caller's order stays."""
        if keys is None:
            return Tool(self.sent)
        return Tool({keys[key]: value for key, value in self.sent.items() if key in keys})


class OpenAiFunction(Function):
    parameters: dict[str, Any] | None = None


def arguments_text(arguments: object) -> str:
    """A past call's arguments. Some clients send the object itself."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else _ENCODER.encode(arguments)


def check_tools(tools: Sequence[Tool], tool_choice: ToolChoice) -> None:
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"may hold at most {MAX_TOOLS} tools")
    names: dict[str, Tool] = {}
    for tool in tools:
        if names.setdefault(tool.name, tool) != tool:
            raise invalid("tools", f"has two different tools named {tool.name[:64]!r}")
    for name in (tool_choice.name, *sorted(tool_choice.allowed or ())):
        if name is not None and name not in names:
            raise invalid("tool_choice", f"names {name[:64]!r}, which is not in `tools`")
    if tool_choice.mode == "required" and not any(map(tool_choice.allows, names)):
        raise invalid("tool_choice", "asks for a call, but there are no `tools` that it allows")
