"""Runs a tool format's parser over a recorded answer."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from orchestrator.chat.format import OutputParser
from orchestrator.chat.tool_formats.base import ToolFormat
from orchestrator.chat.tool_formats.registry import DEFAULT_TOOL_FORMAT


class _Function(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    function: _Function


class Recording(BaseModel):
    """An answer, and as much of its request as bears on how it is read."""

    output: str
    thinking: bool = False
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    engine_finish: Literal["stop", "length"] = "stop"

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields

    def parser(self, tool_format: ToolFormat = DEFAULT_TOOL_FORMAT) -> OutputParser:
        if isinstance(self.tool_choice, _Tool):
            choice = ToolChoice("required", self.tool_choice.function.name, self.parallel_tool_calls)
        else:
            choice = ToolChoice(self.tool_choice, None, self.parallel_tool_calls)
        tools = [Tool(dict(tool.function)) for tool in self.tools]
        return tool_format.parser(tools, choice, in_reasoning=self.thinking)

    def events(self, chunks: Iterable[str], tool_format: ToolFormat = DEFAULT_TOOL_FORMAT) -> Iterator[Event]:
        parser = self.parser(tool_format)
        for chunk in chunks:
            yield from parser.feed(chunk)
        yield from parser.finish(truncated=self.engine_finish == "length")


def reading(events: Iterable[Event]) -> dict[str, Any]:
    """The content, reasoning, whole calls and outcome of an answer."""
    content: list[str] = []
    reasoning: list[str] = []
    arguments: list[str] = []
    calls = []
    name, outcome = "", "ok"
    for event in events:
        match event:
            case CallArguments():
                arguments.append(event.text)
            case Content():
                content.append(event.text)
            case Reasoning():
                reasoning.append(event.text)
            case CallStart():
                name, arguments = event.name, []
            case CallEnd():
                calls.append({"name": name, "arguments": json.loads("".join(arguments))})
            case _:
                outcome = "malformed"
    return {"content": "".join(content), "reasoning": "".join(reasoning), "calls": calls, "outcome": outcome}
