"""OpenAI's Responses, without stored state."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from orchestrator.api.completion.params import CompletionParams
from orchestrator.api.requests.base import ConversationBody, MaxTokens, SamplingBody, Stops
from orchestrator.api.requests.content import OutputFormat, PlainFormat
from orchestrator.api.requests.parts import refuse_unreadable_question
from orchestrator.api.requests.responses_items import Item, Items, added_tools, history, updated
from orchestrator.api.requests.responses_tools import ResponsesTools, Toolbox, flat_name
from orchestrator.api.requests.system import note_unavailable, system_text
from orchestrator.api.requests.tools import FORCED_TOOL_CURE, ToolMode, check_tools
from orchestrator.api.requests.validation import (
    UNSUPPORTED_VALUE,
    Array,
    Object,
    OneOf,
    Verbatim,
    invalid,
    unsupported,
)
from orchestrator.chat.conversation import Conversation, EffortName, Message, ToolChoice

_NOT_STORED = "is not supported, since no response is stored. Send the whole history as `input`"


class ResponsesNamedTool(Object):
    type: Literal["function", "custom"]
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
    summary: str = ""
    generate_summary: str = ""
    """The older spelling."""

    def wants_summary(self) -> bool:
        return (self.summary or self.generate_summary) not in ("", "none")


class TextConfig(Object):
    format: OutputFormat = PlainFormat()


class ResponsesConversation(ConversationBody):
    previous_response_id: Annotated[None, unsupported(problem=_NOT_STORED)] = None
    conversation: Annotated[None, unsupported()] = None
    prompt: Annotated[None, unsupported()] = None
    background: Annotated[None, unsupported(False)] = None
    truncation: Literal["auto", "disabled", ""] = "disabled"
    """Nothing is ever cut, here or for `context_management`: a prompt that does not fit is refused."""
    top_logprobs: Annotated[None, unsupported(0)] = None
    input: Items
    instructions: str = ""
    tools: ResponsesTools = ()
    tool_choice: Annotated[
        ToolMode | ResponsesNamedTool | ResponsesAllowedTools, OneOf("type", FORCED_TOOL_CURE)
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    include: Array[Any] = ()

    def to_conversation(self) -> Conversation:
        if "message.output_text.logprobs" in self.include:
            raise invalid("include", "asks for logprobs, which need Chat Completions", UNSUPPORTED_VALUE)
        if isinstance(self.input, str):
            messages = [Message("user", self.input)]
        else:
            refuse_unreadable_question("input", self.input)
            messages = list(history(self.input))
        if not messages:
            raise invalid("input", "must hold at least one item")
        if instructions := system_text(self.instructions):
            messages.insert(0, Message("system", instructions))
        toolbox, tool_choice = self.toolbox(), self._tool_choice()
        tools = toolbox.tools
        check_tools(tools, tool_choice, toolbox.unavailable)
        template = self.chat_template_kwargs
        asked, form = updated(
            self._items(), self.reasoning.effort or template.reasoning_effort, self.text.format
        )
        thinking, effort = self._thinking(asked != "none" and template.thinks(), asked)
        return Conversation(
            messages=note_unavailable(messages, toolbox.unavailable),
            tools=tools,
            tool_choice=tool_choice,
            response_format=self.only_format(form.to_format()),
            thinking=thinking,
            effort=effort,
            effort_name=asked,
            drop_thinking=template.drop_thinking,
            template_arguments=template.sent,
        )

    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, added_tools(self._items()))

    def _items(self) -> Sequence[Item]:
        return () if isinstance(self.input, str) else self.input

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, str):
            return ToolChoice(self.tool_choice or "auto", None, self.parallel_tool_calls)
        if self.tool_choice.type == "allowed_tools":
            offered = [tool for tool in self.tool_choice.tools if tool.name and tool.type != "mcp"]
            names = frozenset(flat_name(tool.namespace, tool.name) for tool in offered)
            return ToolChoice(self.tool_choice.mode, None, self.parallel_tool_calls, names)
        name = flat_name(self.tool_choice.namespace, self.tool_choice.name)
        return ToolChoice("required", name, self.parallel_tool_calls)


class ResponsesBody(Verbatim, ResponsesConversation, SamplingBody):
    max_output_tokens: MaxTokens | None = None
    stop: Stops = ()
    store: Any = None

    def wants_encrypted_reasoning(self) -> bool:
        """With `store: false`, the AI SDK drops reasoning that has none, yet may not ask for it."""
        return self.store is False or "reasoning.encrypted_content" in self.include

    def to_params(self, vocab_size: int) -> CompletionParams:
        return self._params(
            self.to_conversation(), vocab_size, max_tokens=self.max_output_tokens, stop=self.stop
        )
