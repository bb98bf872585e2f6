"""Anthropic's Messages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from typing_extensions import TypedDict, TypeIs

from orchestrator.api.completion.params import CompletionParams
from orchestrator.api.requests.base import ConversationBody, MaxTokens, SamplingBody, Stops
from orchestrator.api.requests.content import (
    PART_SEPARATOR,
    AnyText,
    OutputFormat,
    PlainFormat,
    RedactedThinking,
    Text,
    parts_of,
    text_of,
)
from orchestrator.api.requests.limits import NO_BUDGET, Budget
from orchestrator.api.requests.messages_tools import AnyTool, ToolChangeBlock, change_text, changed_tools
from orchestrator.api.requests.parts import PART, Content, refuse_unreadable_question
from orchestrator.api.requests.system import note_unavailable, system_text
from orchestrator.api.requests.tools import arguments_text, check_tools, tool_result
from orchestrator.api.requests.validation import Array, Maybe, Object, OneOf, unsupported
from orchestrator.chat.conversation import (
    Conversation,
    EffortName,
    Message,
    ToolCall,
    ToolChoice,
    as_reminder,
)


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: Maybe[str]


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: Maybe[str]
    name: str
    input: Maybe[dict[str, Any]]


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: Maybe[str]
    content: Maybe[Content]
    is_error: Maybe[bool]


UserBlock = AnyText | ToolResultBlock
AssistantBlock = AnyText | ThinkingBlock | RedactedThinking | ToolUseBlock


class UserMessage(TypedDict):
    role: Literal["user"]
    content: Maybe[Annotated[str | Array[Annotated[UserBlock, PART]], OneOf()]]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: Maybe[Annotated[str | Array[Annotated[AssistantBlock, PART]], OneOf()]]


class TurnConfig(Object):
    effort: EffortName = ""


class SystemMessage(TypedDict):
    role: Literal["system"]
    content: Maybe[Annotated[str | Array[Annotated[AnyText | ToolChangeBlock, PART]], OneOf()]]
    output_config: Maybe[TurnConfig]
    clear_at: Maybe[str]


class MessagesToolMode(Object):
    type: Literal["auto", "any", "none", ""] = "auto"
    disable_parallel_tool_use: bool = False

    def to_tool_choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else self.type or "auto", None, parallel)


class MessagesNamedTool(Object):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False

    def to_tool_choice(self) -> ToolChoice:
        return ToolChoice("required", self.name, not self.disable_parallel_tool_use)


class MessagesThinking(Object):
    type: Literal["enabled", "adaptive", "between_tools", "disabled", ""] = ""
    budget_tokens: Budget = NO_BUDGET


class OutputConfig(Object):
    effort: EffortName = ""
    format: OutputFormat | None = None


class MessagesConversation(ConversationBody):
    messages: Annotated[
        Array[Annotated[UserMessage | AssistantMessage | SystemMessage, OneOf("role")]], Field(min_length=1)
    ]
    system: Text = ""
    tools: Array[AnyTool] = ()
    tool_choice: Annotated[MessagesToolMode | MessagesNamedTool, OneOf("type")] = MessagesToolMode()
    thinking: MessagesThinking = MessagesThinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat = PlainFormat()
    container: Annotated[None, unsupported()] = None
    mcp_servers: Annotated[None, unsupported([])] = None

    @model_validator(mode="before")
    @staticmethod
    def _without_overridden_fields(sent: Any) -> Any:
        """`output_config` comes before the older spellings, which a gateway may send in another dialect."""
        if not isinstance(sent, dict) or not isinstance(config := sent.get("output_config"), dict):
            return sent
        overridden = {
            "output_format": config.get("format") is not None,
            "thinking": config.get("effort") == "none",
        }
        return {key: value for key, value in sent.items() if not overridden.get(key)}

    def to_conversation(self) -> Conversation:
        template, mode = self.chat_template_kwargs, self.thinking.type
        refuse_unreadable_question("messages", self.messages)
        systems = [message for message in self.messages if message["role"] == "system"]
        changes = [
            block for message in systems for block in parts_of(message["content"]) if _is_change(block)
        ]
        tools, unavailable, allowed = changed_tools(self.tools, changes)
        tool_choice = replace(self.tool_choice.to_tool_choice(), allowed=allowed)
        check_tools(tools, tool_choice, unavailable)
        messages = note_unavailable(list(self._history()), unavailable)
        efforts = [config.effort for message in systems if (config := message["output_config"])]
        asked = next(filter(None, reversed(efforts)), self.output_config.effort or template.reasoning_effort)
        switch = mode != "disabled" if mode else template.thinks()
        thinking, effort = self._thinking(asked != "none" and switch, asked)
        # This API has no `strict` here, and always keeps to the schema.
        response = (self.output_config.format or self.output_format).to_format()
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=tool_choice,
            response_format=self.only_format(response and replace(response, strict=True)),
            thinking=thinking,
            effort=effort,
            effort_name=asked,
            drop_thinking=template.drop_thinking,
            template_arguments=template.sent,
            continue_last=messages[-1].role == "assistant" and not messages[-1].calls,
        )

    def _history(self) -> Iterator[Message]:
        if system := system_text(self.system):
            yield Message("system", system)
        later: list[tuple[bool, Sequence[Any]]] = []
        last_user = max(
            (i for i, message in enumerate(self.messages) if message["role"] == "user"), default=0
        )
        for index, message in enumerate(self.messages):
            if message["role"] != "system":
                later.append((message["role"] == "assistant", parts_of(message["content"])))
            elif message["clear_at"] == "next_user_message" and index < last_user:
                continue
            elif not later:
                yield Message("system", _system_message(message))
            elif text := _system_message(message):
                later.append((False, [as_reminder(text)]))
        # In this API, neighbouring messages of one role are one turn.
        for answers, turn in groupby(later, itemgetter(0)):
            blocks = [block for _, content in turn for block in content]
            yield from [_assistant_turn(blocks)] if answers else _user_turn(blocks)


class MessagesBody(MessagesConversation, SamplingBody):
    max_tokens: MaxTokens | None = None
    stop_sequences: Stops = ()

    def to_params(self, vocab_size: int) -> CompletionParams:
        return self._params(
            self.to_conversation(),
            vocab_size,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            budgets=[self.thinking.budget_tokens],
        )


def _is_change(block: AnyText | ToolChangeBlock) -> TypeIs[ToolChangeBlock]:
    return not isinstance(block, str) and "tool" in block


def _system_message(message: SystemMessage) -> str:
    blocks = parts_of(message["content"])
    return system_text([change_text(block) if _is_change(block) else block for block in blocks])


def _user_turn(blocks: Iterable[UserBlock]) -> list[Message]:
    messages: list[Message] = []
    texts: list[AnyText] = []
    for block in blocks:
        if isinstance(block, str) or block["type"] != "tool_result":
            texts.append(block)
            continue
        if texts:
            messages.append(Message("user", text_of(texts)))
            texts = []
        messages.append(
            tool_result(block["tool_use_id"], text_of(block["content"]), failed=block["is_error"])
        )
    if texts or not messages:
        messages.append(Message("user", text_of(texts)))
    return messages


def _assistant_turn(blocks: Iterable[AssistantBlock]) -> Message:
    thoughts, texts, calls = [], [], []
    for block in blocks:
        if isinstance(block, str):
            texts.append(block)
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"] or "")
        elif block["type"] == "tool_use":
            calls.append(ToolCall(block["id"] or "", block["name"], arguments_text(block["input"] or {})))
        elif block["type"] != "redacted_thinking":
            texts.append(block["text"])
    reasoning = PART_SEPARATOR.join(thoughts) if thoughts else None
    return Message("assistant", PART_SEPARATOR.join(texts), reasoning, calls)
