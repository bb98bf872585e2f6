"""OpenAI's Responses, without stored state."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from orchestrator.api.completion.params import CompletionParams
from orchestrator.api.requests.base import ConversationBody, MaxTokens, SamplingBody, Stops
from orchestrator.api.requests.content import (
    EFFORTS,
    PART_SEPARATOR,
    EffortName,
    OutputFormat,
    PlainFormat,
    Text,
    text_of,
)
from orchestrator.api.requests.tools import OpenAiFunction, ToolMode, arguments_text, check_tools
from orchestrator.api.requests.validation import (
    UNSUPPORTED_VALUE,
    Array,
    Maybe,
    Object,
    OneOf,
    Verbatim,
    invalid,
    unsupported,
)
from orchestrator.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice

_MAX_NAMESPACE = 256
"""A namespace's name is repeated in each of its functions' names."""
_TOOL_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}
_NOT_STORED = "is not supported, since no response is stored. Send the whole history as `input`"


class MessageItem(TypedDict):
    type: Annotated[Literal["message", "", None], Field(default="message")]
    role: Literal["user", "assistant", "system", "developer"]
    content: Maybe[Text]


class ReasoningText(TypedDict):
    text: Maybe[str]


class ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    content: Maybe[Array[ReasoningText]]
    summary: Maybe[Array[ReasoningText]]


class CallItem(TypedDict):
    type: Literal["function_call"]
    call_id: Maybe[str]
    namespace: Maybe[str]
    name: str
    arguments: Maybe[Any]


class CallOutputItem(TypedDict):
    type: Literal["function_call_output"]
    call_id: Maybe[str]
    output: Maybe[Text]


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem


class ResponsesTool(OpenAiFunction):
    type: Literal["function"]

    def to_tools(self) -> Iterator[Tool]:
        yield self.to_tool(_TOOL_KEYS)


class Namespace(Object):
    type: Literal["namespace"]
    name: Annotated[str, Field(max_length=_MAX_NAMESPACE)]
    description: str = ""
    tools: Array[Annotated[ResponsesTool, OneOf("type")]] = ()

    def to_tools(self) -> Iterator[Tool]:
        for index, function in enumerate(self.tools):
            flat = {**function.to_tool(_TOOL_KEYS).function, "name": _flat_name(self.name, function.name)}
            # Said once, on the first function: on each, it would grow the prompt by their product.
            if self.description and index == 0:
                flat["description"] = f"{self.description}{PART_SEPARATOR}{function.description}".rstrip()
            yield Tool(flat)


class ResponsesNamedTool(Object):
    type: Literal["function"]
    namespace: str = ""
    name: str


class AllowedTool(Object):
    """One without a name is hosted, and so never offered to the model."""

    type: str = "function"
    namespace: str = ""
    name: str = ""


class ResponsesAllowedTools(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Array[AllowedTool]


class ResponsesReasoning(Object):
    effort: EffortName = ""


class TextConfig(Object):
    format: OutputFormat = PlainFormat()


class ResponsesConversation(ConversationBody):
    previous_response_id: Annotated[None, unsupported(problem=_NOT_STORED)] = None
    conversation: Annotated[None, unsupported()] = None
    prompt: Annotated[None, unsupported()] = None
    background: Annotated[None, unsupported(False)] = None
    context_management: Annotated[None, unsupported([])] = None
    truncation: Annotated[None, unsupported("disabled")] = None
    top_logprobs: Annotated[None, unsupported(0)] = None
    input: Annotated[str | Array[Annotated[Item, OneOf("type")]], OneOf()]
    instructions: str = ""
    tools: Array[Annotated[ResponsesTool | Namespace, OneOf("type")]] = ()
    tool_choice: Annotated[ToolMode | ResponsesNamedTool | ResponsesAllowedTools, OneOf("type")] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    include: Array[Any] = ()

    def to_conversation(self) -> Conversation:
        if "message.output_text.logprobs" in self.include:
            raise invalid("include", "asks for logprobs, which need Chat Completions", UNSUPPORTED_VALUE)
        messages = (
            [Message("user", self.input)] if isinstance(self.input, str) else list(_history(self.input))
        )
        if not messages:
            raise invalid("input", "must hold at least one item")
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        tools, tool_choice = [tool for entry in self.tools for tool in entry.to_tools()], self._tool_choice()
        check_tools(tools, tool_choice)
        template = self.chat_template_kwargs
        effort = self.reasoning.effort or template.reasoning_effort
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=tool_choice,
            response_format=self.only_format(self.text.format.to_format()),
            thinking=effort != "none" and template.thinks(True),
            effort=EFFORTS[effort],
            drop_thinking=template.drop_thinking,
            template_arguments=template.other_names(),
        )

    def namespaced_names(self) -> dict[str, dict[str, str]]:
        """For the name under which the model knows each nested function, the caller's fields for it."""
        return {
            _flat_name(entry.name, function.name): {"namespace": entry.name, "name": function.name}
            for entry in self.tools
            if entry.type == "namespace"
            for function in entry.tools
        }

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, str):
            return ToolChoice(self.tool_choice or "auto", None, self.parallel_tool_calls)
        if self.tool_choice.type == "allowed_tools":
            offered = [tool for tool in self.tool_choice.tools if tool.name and tool.type != "mcp"]
            names = frozenset(_flat_name(tool.namespace, tool.name) for tool in offered)
            return ToolChoice(self.tool_choice.mode, None, self.parallel_tool_calls, names)
        name = _flat_name(self.tool_choice.namespace, self.tool_choice.name)
        return ToolChoice("required", name, self.parallel_tool_calls)


class ResponsesBody(Verbatim, ResponsesConversation, SamplingBody):
    max_output_tokens: MaxTokens | None = None
    stop: Stops = ()

    def to_params(self, vocab_size: int) -> CompletionParams:
        return self._params(
            self.to_conversation(), vocab_size, max_tokens=self.max_output_tokens, stop=self.stop
        )


def _flat_name(namespace: str | None, name: str) -> str:
    """The model's tools are a flat list, so a namespace becomes a prefix."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


@dataclass
class _AssistantTurn:
    """This API spreads one over several items."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def end(self) -> Iterator[Message]:
        if self.thoughts or self.texts or self.calls:
            reasoning = PART_SEPARATOR.join(self.thoughts) if self.thoughts else None
            yield Message("assistant", PART_SEPARATOR.join(self.texts), reasoning, self.calls)
            self.thoughts, self.texts, self.calls = [], [], []


def _history(items: Iterable[Item]) -> Iterator[Message]:
    turn = _AssistantTurn()
    for item in items:
        if item["type"] == "reasoning":
            if turn.texts or turn.calls:
                yield from turn.end()
            turn.thoughts += [part["text"] or "" for part in item["content"] or item["summary"] or ()]
        elif item["type"] == "function_call":
            name = _flat_name(item["namespace"], item["name"])
            turn.calls.append(ToolCall(item["call_id"] or "", name, arguments_text(item["arguments"])))
        elif item["type"] == "function_call_output":
            yield from turn.end()
            yield Message("tool", text_of(item["output"]), call_id=item["call_id"] or "")
        elif item["role"] == "assistant":
            if turn.texts and not turn.calls:
                yield from turn.end()
            turn.texts.append(text_of(item["content"]))
        else:
            yield from turn.end()
            yield Message("user" if item["role"] == "user" else "system", text_of(item["content"]))
    yield from turn.end()
