"""What the chat APIs spell alike about tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from orchestrator.api.requests.validation import Object, Verbatim, invalid
from orchestrator.chat.conversation import Message, Tool, ToolCall, ToolChoice

MAX_TOOLS = 1024
CUSTOM_INPUT = "input"
FORCED_TOOL_CURE = (
    "Only a function can be forced here. Declare the tool as one and run it yourself, or use auto"
)
# Given an option, `json.dumps` builds an encoder for each of a history's calls.
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)

ToolMode = Literal["auto", "none", "required", ""]


class Function(Verbatim):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    strict: bool = False

    keys: ClassVar[Mapping[str, str] | None] = None
    """Maps the API's own keys to OpenAI's, and drops the rest. The caller's order stays."""

    def to_tool(self) -> Tool:
        if (keys := self.keys) is None:
            return Tool(self.sent)
        return Tool({keys[key]: value for key, value in self.sent.items() if key in keys})


class OpenAiFunction(Function):
    parameters: dict[str, Any] | None = None


class CustomGrammar(Object):
    syntax: str = ""
    definition: str = ""


class CustomFormat(CustomGrammar):
    grammar: CustomGrammar | None = None
    """Where Chat Completions has the two fields."""


class CustomTool(Object):
    """A tool whose input is free text. The model sees a function with that as its one parameter."""

    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    format: CustomFormat = CustomFormat()

    def to_tool(self) -> Tool:
        grammar, about = self.format.grammar or self.format, "The whole input, as plain text."
        if grammar.definition:
            about += f" It must fit this {grammar.syntax} grammar:\n{grammar.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: {"type": "string", "description": about}},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        return Tool(
            {"name": self.name, "description": self.description, "parameters": parameters, "strict": True}
        )


class UnavailableTool(Object):
    """One that its provider runs, or whose schema only that provider's models know. It is left out."""

    type: str
    name: str = ""

    @model_validator(mode="before")
    @staticmethod
    def _not_a_function(sent: dict[str, Any]) -> Any:
        """One in another API's shape, or with a misspelled type, must not go missing."""
        function = sent.get("function")
        if (
            sent["type"] == "function"
            or sent.get("input_schema")
            or (type(function) is dict and "parameters" in function)
        ):
            advice = "Declare a function as this API does: with the type `function`, or in Messages with none"
            raise PydanticCustomError("unknown_kind", advice, {"key": "type"})
        return sent

    @property
    def label(self) -> str:
        return (self.name or self.type)[:64]


class Offered(Protocol):
    def to_tool(self) -> Tool: ...


def split_tools(offered: Sequence[Offered | UnavailableTool]) -> tuple[list[Tool], list[str]]:
    """The tools that the model can call, and the labels of the others."""
    return (
        [tool.to_tool() for tool in offered if not isinstance(tool, UnavailableTool)],
        [tool.label for tool in offered if isinstance(tool, UnavailableTool)],
    )


def custom_call(call_id: str | None, name: str, text: str | None) -> ToolCall:
    return ToolCall(call_id or "", name, arguments_text({CUSTOM_INPUT: text or ""}))


def tool_result(call_id: str | None, text: str, *, failed: bool | None = None) -> Message:
    return Message("tool", f"[Tool error] {text}" if failed else text, call_id=call_id or "")


def arguments_text(arguments: object) -> str:
    """A past call's arguments. Some clients send the object itself."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else _ENCODER.encode(arguments)


def check_tools(tools: Sequence[Tool], tool_choice: ToolChoice, unavailable: Sequence[str] = ()) -> None:
    if len(tools) + len(unavailable) > MAX_TOOLS:
        raise invalid("tools", f"may hold at most {MAX_TOOLS} tools")
    names: dict[str, Tool] = {}
    for tool in tools:
        if names.setdefault(tool.name, tool) != tool:
            raise invalid("tools", f"has two different tools named {tool.name[:64]!r}")
    if tool_choice.mode == "required" and tool_choice.name not in names:
        forced = unavailable[0] if unavailable and not tools and not tool_choice.name else tool_choice.name
        if forced in unavailable:
            raise invalid(
                "tool_choice", f"forces {forced!r}, which this server does not have. {FORCED_TOOL_CURE}"
            )
    for name in (tool_choice.name, *sorted(tool_choice.allowed or ())):
        if name is not None and name not in names:
            raise invalid("tool_choice", f"names {name[:64]!r}, which is not in `tools`")
    if tool_choice.mode == "required" and not any(map(tool_choice.allows, names)):
        raise invalid("tool_choice", "asks for a call, but there are no `tools` that it allows")
