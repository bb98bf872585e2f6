"""Writes a conversation as DeepSeek's models read it, in pieces of `Markup` and of users' text."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.chat.conversation import Conversation, Effort, Message, Tool, ToolCall
from orchestrator.chat.deepseek import history, wording
from orchestrator.chat.deepseek.profiles import Profile
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN
from orchestrator.chat.tool_formats.dsml.dialects import SEPARATOR, Dialect
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.tokenizing import Markup

DEFAULT_EFFORT: Effort = "high"
"""As in DeepSeek's API."""
_BLANK_LINE = "\n\n"
_NAME = "\0"


class PromptPieces(NamedTuple):
    pieces: list[str]
    in_reasoning: bool

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def encode(conversation: Conversation, profile: Profile) -> PromptPieces:
    """The prompt, which ends inside an answer: a new one, or the last message if that is to be continued."""
    messages = history.arrange(conversation.messages, profile)
    if not conversation.continue_last:
        messages.append(Message("assistant"))
    elif not messages or messages[-1].role != "assistant" or messages[-1].calls:
        raise InvalidRequest(
            "Only a last assistant message without tool calls can be continued.", param="messages"
        )
    tools = () if conversation.tool_choice.mode == "none" else conversation.tools
    keep_all = not conversation.drop_thinking or (bool(tools) and profile.tools_keep_reasoning)
    reasons_from = 0 if keep_all else _last_user_turn(messages, profile)

    # Where system turns have no marker, those at the start make one text.
    leading = next(i for i, message in enumerate(messages) if message.role != "system")
    leading = min(leading, 1) if profile.system else leading
    pieces = list(_preamble(conversation, profile, messages[:leading], tools))
    previous = "system"
    for i in range(leading, len(messages)):
        message = messages[i]
        if message.role == "assistant":
            reasons = conversation.thinking and i >= reasons_from
            pieces.append(_answer_header(previous, profile))
            pieces += _answer(message, profile.dialect, reasons=reasons, whole=i + 1 < len(messages))
        elif message.role == "tool":
            pieces += _result(message, previous, messages[i + 1].role, profile)
        else:
            pieces += (_header(message.role, previous, profile), message.content)
        previous = message.role
    return PromptPieces(pieces, in_reasoning=conversation.thinking and not messages[-1].content)


def tool_section(tools: Sequence[Tool], profile: Profile) -> list[str]:
    before, after = profile.tools
    definitions = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
    return [_BLANK_LINE, Markup(before), definitions, Markup(after)]


def _last_user_turn(messages: Sequence[Message], profile: Profile) -> int:
    roles = {"user"}
    if profile.results_as_user:
        roles.add("tool")
    if profile.system:
        roles.add("system")
    return max((i for i, message in enumerate(messages) if message.role in roles), default=0)


def _preamble(
    conversation: Conversation, profile: Profile, system: Sequence[Message], tools: Sequence[Tool]
) -> Iterator[str]:
    effort = profile.efforts.get(conversation.effort or DEFAULT_EFFORT, "") if conversation.thinking else ""
    response = conversation.response_format
    if response and not response.is_json:  # The format has no words for it, so the grammar alone holds it.
        response = None
    yield Markup(wording.BOS)
    if effort or system or tools or response:
        yield Markup(profile.system + effort)
    yield _BLANK_LINE.join(message.content for message in system)
    if tools:
        yield from tool_section(tools, profile)
    if response is None:
        return
    if response.schema is None:
        yield Markup(_BLANK_LINE + profile.any_json)
    else:
        yield Markup(_BLANK_LINE + wording.SCHEMA)
        yield json.dumps(response.schema, ensure_ascii=False)


def _header(role: str, previous: str, profile: Profile) -> Markup:
    """What opens a message of the user, the system or a reminder."""
    if role == "latest_reminder":
        return Markup(profile.reminder)
    if role == "system":
        # Without a marker, it would run into the last word of the text before it.
        return Markup(profile.system or ("" if previous == "assistant" else _BLANK_LINE))
    if previous not in ("user", "tool"):
        return Markup(wording.USER)
    if profile.results_as_user:
        return Markup(_BLANK_LINE)
    # V3.2 merges no turns: it leaves an empty answer between them.
    return Markup(_answer_header(previous, profile) + THINK_CLOSE + wording.USER)


def _answer_header(previous: str, profile: Profile) -> Markup:
    resumes = previous == "tool" and not profile.results_as_user
    return Markup(_BLANK_LINE if resumes else wording.ASSISTANT)


def _result(message: Message, previous: str, following: str, profile: Profile) -> Iterator[str]:
    if profile.results_as_user:
        yield _header("user", previous, profile)
        yield from (Markup("<tool_result>"), message.content, Markup("</tool_result>"))
        return
    if previous != "tool":
        yield Markup("\n\n<function_results>")
    yield from (Markup("\n<result>"), message.content, Markup("</result>"))
    if following != "tool":
        yield Markup("\n</function_results>")


def _answer(message: Message, dialect: Dialect, *, reasons: bool, whole: bool) -> Iterator[str]:
    if reasons:
        yield from (Markup(THINK_OPEN), message.reasoning or "")
        if not whole and not message.content:
            return
    yield from (Markup(THINK_CLOSE), message.content)
    if message.calls:
        yield Markup(SEPARATOR + dialect.calls_open)
        for call in message.calls:
            yield from _call(call, dialect)
        yield Markup("\n" + dialect.calls_close)
    if whole:
        yield Markup(wording.EOS)


def _call(call: ToolCall, dialect: Dialect) -> Iterator[str]:
    yield from _named(f"\n{dialect.invoke_open(_NAME)}\n", call.name)
    for i, (name, value, is_string) in enumerate(history.parameters(call.arguments)):
        yield from _named(("\n" if i else "") + dialect.parameter_open(_NAME, string=is_string), name)
        yield from (value, Markup(dialect.parameter_close))
    yield Markup("\n" + dialect.invoke_close)


def _named(tag: str, name: str) -> tuple[str, str, str]:
    """A tag is markup, but the name in it is a user's text."""
    before, after = tag.split(_NAME)
    return Markup(before), name, Markup(after)
