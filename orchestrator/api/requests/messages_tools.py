"""The tools of Messages: those that a request declares, and the changes that its system messages make."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from orchestrator.api.requests.tools import Function, UnavailableTool, split_tools
from orchestrator.api.requests.validation import Maybe, Needed, OneOf
from orchestrator.chat.conversation import Tool

_TOOL_KEYS = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}


class MessagesTool(Function):
    type: Literal["custom", ""] = "custom"
    input_schema: dict[str, Any] | None = None

    keys = _TOOL_KEYS


AnyTool = Annotated[MessagesTool, OneOf("type", other=UnavailableTool)]


class ChangedTool(TypedDict):
    name: Maybe[str]
    definition: Maybe[AnyTool]


class ToolChangeBlock(TypedDict):
    type: Literal["tool_addition", "tool_removal"]
    tool: Needed[ChangedTool]


def change_text(change: ToolChangeBlock) -> str:
    return f"[Tool {'added' if change['type'] == 'tool_addition' else 'withdrawn'}: {_name(change)}]"


def changed_tools(
    declared: Sequence[AnyTool], changes: Sequence[ToolChangeBlock]
) -> tuple[list[Tool], list[str], frozenset[str] | None]:
    """As `split_tools`, and the names that may be called, if some are withdrawn."""
    added = {tool.name: tool for change in changes if (tool := change["tool"]["definition"])}
    tools, unavailable = split_tools(
        [*(tool for tool in declared if tool.name not in added), *added.values()]
    )
    last = {_name(change): change["type"] for change in changes}
    allowed = [tool.name for tool in tools if last.get(tool.name) != "tool_removal"]
    return tools, unavailable, frozenset(allowed) if len(allowed) < len(tools) else None


def _name(change: ToolChangeBlock) -> str:
    definition = change["tool"]["definition"]
    return definition.name if definition else change["tool"]["name"] or ""
