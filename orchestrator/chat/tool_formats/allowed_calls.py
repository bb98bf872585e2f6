"""Holds an answer's calls to the request's `tools` and `tool_choice`, in any format."""

from collections.abc import Sequence

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.events import MalformedKind
from orchestrator.chat.tool_formats.errors import MalformedOutput


class AllowedCalls:
    """Each method raises `MalformedOutput` where the request does not allow what the model did."""

    def __init__(self, tools: Sequence[Tool], choice: ToolChoice) -> None:
        self._tools = tools
        self._choice = choice
        self._called = False

    def call(self, name: str) -> Tool:
        choice = self._choice
        if choice.mode == "none" or (self._called and not choice.parallel):
            raise MalformedOutput(MalformedKind.FORBIDDEN_CALL)
        tool = next((tool for tool in self._tools if tool.name == name), None)
        if tool is None:
            raise MalformedOutput(MalformedKind.UNKNOWN_TOOL)
        if not choice.allows(name):
            raise MalformedOutput(MalformedKind.FORBIDDEN_CALL)
        self._called = True
        return tool

    def stop(self) -> None:
        """The model has ended its answer by its own choice."""
        if self._choice.mode == "required" and not self._called:
            raise MalformedOutput(MalformedKind.MISSING_CALL)
