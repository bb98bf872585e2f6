"""The tools of Responses, as the flat list of functions that the model sees."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.api.requests.content import PART_SEPARATOR
from orchestrator.api.requests.tools import CustomTool, OpenAiFunction, UnavailableTool
from orchestrator.api.requests.validation import Array, Object, OneOf
from orchestrator.chat.conversation import Tool

TOOL_SEARCH = "tool_search"
_MAX_NAMESPACE = 256
"""A namespace's name is repeated in each of its functions' names."""
_TOOL_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}


class ResponsesFunction(OpenAiFunction):
    type: Literal["function"]

    keys = _TOOL_KEYS


class ResponsesCustomTool(CustomTool):
    type: Literal["custom"]


class Namespace(Object):
    type: Literal["namespace"]
    name: Annotated[str, Field(max_length=_MAX_NAMESPACE)]
    description: str = ""
    tools: Array[Annotated[ResponsesFunction | ResponsesCustomTool, OneOf("type")]] = ()


class ToolSearch(Object):
    """Finds tools that are not yet declared. Where the client runs it, it is a function in all but name."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str = ""
    parameters: dict[str, Any] | None = None

    def to_tool(self) -> Tool:
        return Tool(
            {"name": TOOL_SEARCH, "description": self.description, "parameters": self.parameters or {}}
        )


_Declared = ResponsesFunction | ResponsesCustomTool | Namespace | ToolSearch
ResponsesTools = Array[Annotated[_Declared, OneOf("type", other=UnavailableTool)]]
AnyTool = _Declared | UnavailableTool


def flat_name(namespace: str | None, name: str) -> str:
    """The model's tools are a flat list, so a namespace becomes a prefix."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """A request's tools, and then those that its history has added, which replace any of the same name."""

    def __init__(self, declared: Iterable[AnyTool], added: Iterable[AnyTool]) -> None:
        self.unavailable: list[str] = []
        self.namespaced: dict[str, dict[str, str]] = {}
        """For the name under which the model knows each nested tool, the caller's fields for it."""
        self.custom: set[str] = set()
        self.searches = False
        first = list(self._flatten(declared))
        later = {tool.name: tool for tool in self._flatten(added)}
        self.tools = [*(tool for tool in first if tool.name not in later), *later.values()]

    def _flatten(self, entries: Iterable[AnyTool]) -> Iterator[Tool]:
        for entry in entries:
            if isinstance(entry, UnavailableTool):
                self.unavailable.append(entry.label)
            elif isinstance(entry, ToolSearch):
                if entry.execution == "client":
                    self.searches = True
                    yield entry.to_tool()
                else:
                    self.unavailable.append(TOOL_SEARCH)
            elif isinstance(entry, Namespace):
                # Said once, on the first tool: on each, it would grow the prompt by their product.
                for index, nested in enumerate(entry.tools):
                    yield self._tool(nested, entry.name, "" if index else entry.description)
            else:
                yield self._tool(entry)

    def _tool(
        self, entry: ResponsesFunction | ResponsesCustomTool, namespace: str = "", about: str = ""
    ) -> Tool:
        name = flat_name(namespace, entry.name)
        function = {**entry.to_tool().function, "name": name}
        if about:
            function["description"] = f"{about}{PART_SEPARATOR}{entry.description}".rstrip()
        if namespace:
            self.namespaced[name] = {"namespace": namespace, "name": entry.name}
        if entry.type == "custom":
            self.custom.add(name)
        else:
            self.custom.discard(name)
        return Tool(function)
