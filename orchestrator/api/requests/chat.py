"""OpenAI's Chat Completions, with DeepSeek's and vLLM's extensions."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from orchestrator.api.completion.params import CompletionParams
from orchestrator.api.requests.base import MAX_LOGPROBS, ChoicesBody, ConversationBody, without_overridden
from orchestrator.api.requests.content import (
    PART_SEPARATOR,
    AnyText,
    ChatOutputFormat,
    PlainFormat,
    RedactedThinking,
    Text,
    parts_of,
    text_of,
)
from orchestrator.api.requests.limits import NO_BUDGET, Budget
from orchestrator.api.requests.parts import PART, Content, refuse_unreadable_question
from orchestrator.api.requests.system import note_unavailable, system_text
from orchestrator.api.requests.tools import (
    FORCED_TOOL_CURE,
    CustomTool,
    OpenAiFunction,
    ToolMode,
    UnavailableTool,
    arguments_text,
    check_tools,
    custom_call,
    split_tools,
    tool_result,
)
from orchestrator.api.requests.validation import (
    Array,
    Maybe,
    Needed,
    Object,
    OneOf,
    integer,
    invalid,
    not_supported,
    unsupported,
)
from orchestrator.chat.conversation import Conversation, EffortName, Message, Tool, ToolCall, ToolChoice


class CalledFunction(TypedDict):
    name: str
    arguments: Maybe[Any]


class ChatToolCall(TypedDict):
    type: Annotated[Literal["function", "", None], Field(default="function")]
    id: Maybe[str]
    function: Needed[CalledFunction]


class CalledCustomTool(TypedDict):
    name: str
    input: Maybe[str]


class ChatCustomCall(TypedDict):
    type: Literal["custom"]
    id: Maybe[str]
    custom: Needed[CalledCustomTool]


class ThinkingPart(TypedDict):
    type: Literal["thinking", "reasoning"]
    thinking: Maybe[Text]
    text: Maybe[str]


class ReasoningDetail(TypedDict):
    """A piece of reasoning as OpenRouter's clients keep it."""

    text: Maybe[str]


class ReasoningBlock(TypedDict):
    """A piece of reasoning as LiteLLM's clients keep it."""

    text: Annotated[Maybe[str], Field(alias="thinking")]


class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "latest_reminder"]
    content: Maybe[Content]
    prefix: Maybe[bool]
    tools: Annotated[None, unsupported([], "is not supported. Put them in `tools`"), Field(default=None)]


class ChatToolMessage(TypedDict):
    role: Literal["tool"]
    content: Maybe[Content]
    tool_call_id: Maybe[str]
    is_error: Maybe[bool]
    prefix: Maybe[bool]


AssistantPart = Annotated[AnyText | ThinkingPart | RedactedThinking, PART]


class ChatAssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: Maybe[Annotated[str | Array[AssistantPart], OneOf()]]
    refusal: Maybe[str]
    reasoning_content: Maybe[str]
    reasoning: Maybe[str]
    reasoning_details: Maybe[Array[ReasoningDetail]]
    thinking_blocks: Maybe[Array[ReasoningBlock]]
    tool_calls: Maybe[Array[Annotated[ChatToolCall | ChatCustomCall, OneOf("type")]]]
    prefix: Maybe[bool]
    function_call: Annotated[None, unsupported(), Field(default=None)]
    audio: Annotated[None, unsupported(), Field(default=None)]


AnyMessage = ChatMessage | ChatAssistantMessage | ChatToolMessage


class FunctionName(Object):
    name: str


class ChatTool(Object):
    type: Literal["function", ""] = "function"
    function: Needed[OpenAiFunction]

    def to_tool(self) -> Tool:
        return self.function.to_tool()


class ChatCustomTool(Object):
    type: Literal["custom"]
    custom: Needed[CustomTool]

    def to_tool(self) -> Tool:
        return self.custom.to_tool()


class ChatNamedTool(Object):
    type: Literal["function", ""] = "function"
    function: Needed[FunctionName]

    @property
    def name(self) -> str:
        return self.function.name


class ChatNamedCustomTool(Object):
    type: Literal["custom"]
    custom: Needed[FunctionName]

    @property
    def name(self) -> str:
        return self.custom.name


class ChatAllowedTools(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: Array[Annotated[ChatNamedTool | ChatNamedCustomTool, OneOf("type")]]


class ChatAllowedChoice(Object):
    type: Literal["allowed_tools"]
    allowed_tools: Needed[ChatAllowedTools]


class ChatThinking(Object):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Budget = NO_BUDGET


class ChatReasoning(Object):
    effort: EffortName = ""
    enabled: bool | None = None
    max_tokens: Budget = NO_BUDGET
    reasoning_effort: Annotated[None, unsupported("", "is not supported. Call it `effort`")] = None


class ChatConversation(ConversationBody):
    messages: Annotated[
        Array[Annotated[AnyMessage, OneOf("role")]],
        Field(min_length=1),
    ]
    tools: Array[Annotated[ChatTool | ChatCustomTool, OneOf("type", other=UnavailableTool)]] = ()
    tool_choice: Annotated[
        ToolMode | ChatNamedTool | ChatNamedCustomTool | ChatAllowedChoice, OneOf("type", FORCED_TOOL_CURE)
    ] = "auto"
    parallel_tool_calls: bool = True
    response_format: ChatOutputFormat = PlainFormat()
    reasoning_effort: EffortName = ""
    reasoning: ChatReasoning = ChatReasoning()
    thinking: ChatThinking = ChatThinking()
    enable_thinking: bool | None = None
    drop_thinking: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: Any = True
    functions: Annotated[None, unsupported([])] = None
    function_call: Annotated[None, unsupported("none")] = None
    audio: Annotated[None, unsupported()] = None
    modalities: Annotated[None, unsupported(["text"])] = None
    web_search_options: dict[str, Any] | None = None
    chat_template: Annotated[None, unsupported()] = None
    documents: Annotated[None, unsupported([])] = None
    echo: Annotated[None, unsupported(False)] = None

    @model_validator(mode="before")
    @staticmethod
    def _without_overridden_reasoning(sent: Any) -> Any:
        """Gateways send several spellings at once, and one that is not read may be in another's dialect."""
        if not isinstance(sent, dict):
            return sent
        sent = {key: dict(value) if type(value) is dict else value for key, value in sent.items()}
        thinking, template, reasoning = (
            part if type(part := sent.get(key)) is dict else {}
            for key in ("thinking", "chat_template_kwargs", "reasoning")
        )
        _keep_first(
            (sent, "reasoning_effort"),
            (reasoning, "effort"),
            (reasoning, "reasoning_effort"),
            (template, "reasoning_effort"),
        )
        has_switch = _keep_first(
            (thinking, "type"),
            (template, "thinking"),
            (template, "enable_thinking"),
            (sent, "enable_thinking"),
            (reasoning, "enabled"),
        )
        if sent.get("reasoning_effort") and not reasoning and (has_switch or sent.get("reasoning") is True):
            sent.pop("reasoning", None)
        return sent

    def to_conversation(self) -> Conversation:
        refuse_unreadable_question("messages", self.messages)
        tools, unavailable = split_tools(self.tools)
        if self.web_search_options is not None:
            unavailable.append("web_search")
        tool_choice = self._tool_choice()
        check_tools(tools, tool_choice, unavailable)
        template = self.chat_template_kwargs
        asked = self.reasoning_effort or self.reasoning.effort or template.reasoning_effort
        thinking, effort = self._thinking(self._thinks(), asked)
        return Conversation(
            messages=note_unavailable([_message(message) for message in self.messages], unavailable),
            tools=tools,
            tool_choice=tool_choice,
            response_format=self.only_format(self.response_format.to_format()),
            thinking=thinking,
            effort=effort,
            effort_name=asked,
            drop_thinking=template.drop_thinking if self.drop_thinking is None else self.drop_thinking,
            continue_last=self._continues(),
            template_arguments=template.sent,
        )

    def custom_names(self) -> frozenset[str]:
        return frozenset(tool.custom.name for tool in self.tools if isinstance(tool, ChatCustomTool))

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, str):
            return ToolChoice(self.tool_choice or "auto", None, self.parallel_tool_calls)
        if self.tool_choice.type == "allowed_tools":
            allowed = self.tool_choice.allowed_tools
            names = frozenset(tool.name for tool in allowed.tools)
            return ToolChoice(allowed.mode, None, self.parallel_tool_calls, names)
        return ToolChoice("required", self.tool_choice.name, self.parallel_tool_calls)

    def _thinks(self) -> bool | None:
        if self.thinking.type:
            return self.thinking.type != "disabled"
        template = self.chat_template_kwargs
        switches = template.thinking, template.enable_thinking, self.enable_thinking, self.reasoning.enabled
        return next((switch for switch in switches if switch is not None), None)

    def _continues(self) -> bool:
        last = self.messages[-1]
        if not (last["prefix"] or self.continue_final_message):
            if self.add_generation_prompt not in (None, True):
                raise not_supported("add_generation_prompt")
            return False
        if last["role"] != "assistant" or last["tool_calls"]:
            param = (
                f"messages[{len(self.messages) - 1}].prefix" if last["prefix"] else "continue_final_message"
            )
            raise invalid(param, "needs the last message to be an assistant's, without tool calls")
        return True


class ChatBody(ChatConversation, ChoicesBody):
    logprobs: bool = False
    top_logprobs: Annotated[int, integer(0, MAX_LOGPROBS)] = 0
    add_special_tokens: Annotated[None, unsupported(False)] = None

    @model_validator(mode="before")
    @staticmethod
    def _one_limit(sent: Any) -> Any:
        return without_overridden(sent, "max_tokens", by="max_completion_tokens")

    def to_params(self, vocab_size: int) -> CompletionParams:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true")
        return self._params(
            self.to_conversation(),
            vocab_size,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            budgets=(self.thinking.budget_tokens, self.reasoning.max_tokens),
        )


def _keep_first(*spellings: tuple[dict[str, Any], str]) -> bool:
    """Removes all but the first that is given, and returns whether one is."""
    given = [(holder, key) for holder, key in spellings if holder.get(key) not in (None, "")]
    for holder, key in given[1:]:
        del holder[key]
    return bool(given)


def _message(entry: AnyMessage) -> Message:
    if entry["role"] == "assistant":
        return _assistant_turn(entry)
    if entry["role"] == "tool":
        return tool_result(entry["tool_call_id"], text_of(entry["content"]), failed=entry["is_error"])
    if entry["role"] == "system" or entry["role"] == "developer":
        return Message("system", system_text(entry["content"]))
    return Message(entry["role"], text_of(entry["content"]))


def _call(call: ChatToolCall | ChatCustomCall) -> ToolCall:
    if call["type"] == "custom":
        return custom_call(call["id"], call["custom"]["name"], call["custom"]["input"])
    return ToolCall(call["id"] or "", call["function"]["name"], arguments_text(call["function"]["arguments"]))


def _assistant_turn(entry: ChatAssistantMessage) -> Message:
    thoughts: list[str] = []
    texts: list[AnyText] = []
    for part in parts_of(entry["content"]):
        if isinstance(part, str):
            texts.append(part)
        elif part["type"] == "thinking" or part["type"] == "reasoning":
            thoughts.append(text_of(part["thinking"]) or part["text"] or "")
        elif part["type"] != "redacted_thinking":
            texts.append(part)
    calls = [_call(call) for call in entry["tool_calls"] or ()]
    return Message("assistant", text_of(texts) or entry["refusal"] or "", _reasoning(entry, thoughts), calls)


def _reasoning(entry: ChatAssistantMessage, thoughts: list[str]) -> str | None:
    """Gateways may repeat the reasoning under several names, some of them blank."""
    spellings = [text for text in (entry["reasoning_content"], entry["reasoning"]) if text is not None]
    if thoughts:
        spellings.append(PART_SEPARATOR.join(thoughts))
    for pieces in (entry["reasoning_details"], entry["thinking_blocks"]):
        if pieces and (texts := [piece["text"] for piece in pieces if piece["text"] is not None]):
            spellings.append("".join(texts))
    return max(spellings, key=lambda text: bool(text.strip()), default=None)
