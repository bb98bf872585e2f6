"""The grammar that holds a whole answer to its request's tools and response format, in any tool format."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from orchestrator.chat.conversation import Conversation, ResponseFormat, Tool, ToolChoice
from orchestrator.chat.grammar import cost
from orchestrator.chat.grammar.lark import check, either, lacking, literal, regex
from orchestrator.chat.grammar.response import response_rule, subject_of, writer_for
from orchestrator.chat.grammar.spec import Announce, Subject, working_on
from orchestrator.chat.think import THINK_CLOSE, THINK_TAGS
from orchestrator.chat.tool_formats.base import ToolFormat
from orchestrator.config.errors import InvalidRequest

_TOGETHER = Subject("the request's schemas together", "tools")
_BLANK = r"[ \t\r\n]*"


@dataclass(frozen=True)
class AnswerSpec:
    """See `GrammarSpec`."""

    schemas: str
    """As JSON: the tools that may be called, and the response's format."""
    subject: Subject
    choice: ToolChoice
    tool_format: ToolFormat
    in_reasoning: bool
    think_ids: tuple[int | None, ...]
    """Of the think tags that are single tokens, which llguidance never matches as text."""

    def build(self, announce: Announce) -> str:
        functions, fields = json.loads(self.schemas)
        response = ResponseFormat(**fields) if fields else None
        tools, banned = [Tool(function) for function in functions], self.tool_format.banned
        lark = writer_for(self.schemas)
        think_open, think_close = (None if token is None else f"<[{token}]>" for token in self.think_ids)
        think_tokens = [token for token in (think_open, think_close) if token]
        prose = lark.terminal(lacking(banned.pattern))
        may_speak = self.choice.mode != "required"

        parts: list[tuple[int, Subject]] = []

        def part(subject: Subject, schema: Any) -> AbstractContextManager[None]:
            weights = cost.weights(schema)
            subject = subject._replace(blame=cost.blame(weights))
            parts.append((weights.total(), subject))
            return working_on(subject, announce)

        answers = []
        if may_speak and response:
            with part(subject_of(response), response.schema):
                answers.append(response_rule(lark, response, banned))
        elif may_speak and tools and self.in_reasoning:
            # An agent that gets reasoning and nothing else stops without a word.
            answers.append(lark.terminal(f"{prose} & ~{regex(_BLANK)}"))
        elif may_speak:
            answers.append(prose)
        if tools:
            frame, calls = self.tool_format.frame(lark, either(think_tokens) if think_tokens else None), []
            for tool in tools:
                with part(Subject(f"the schema of the tool {tool.name[:256]!r}", "tools"), tool.parameters):
                    calls.append(frame.call(tool, enforced=tool.strict or not may_speak))
            call = lark.rule(" | ".join(calls))
            parallel = self.choice.parallel and self.choice.name is None
            answers.append(
                frame.block(call, prose=prose if may_speak and not response else None, parallel=parallel)
            )

        reasoning = ""
        if self.in_reasoning:
            reasoning = (
                f"{prose} {think_close}" if think_close else lark.terminal(f"{prose} {literal(THINK_CLOSE)}")
            )
        grammar = lark.text(f"{reasoning} {either(answers)}")
        whole = max(parts)[1] if parts else self.subject
        if len(parts) > 1:
            whole = whole._replace(name=f"{_TOGETHER.name}, of which the costliest is {whole.name}")
        with working_on(whole, announce):
            check(grammar, [*(tool.parameters for tool in tools), response and response.schema])
        return grammar


def answer_spec(
    conversation: Conversation, tool_format: ToolFormat, *, in_reasoning: bool, marker_ids: Mapping[str, int]
) -> AnswerSpec | None:
    """None where there is nothing to enforce. Raises `InvalidRequest`."""
    choice, response = conversation.tool_choice, conversation.response_format
    tools = [tool for tool in conversation.tools if choice.allows(tool.name)]
    if choice.mode == "required" and not tools:
        raise InvalidRequest("tool_choice demands a call, but no such tool is in tools", param="tool_choice")
    # Agents ask for titles and summaries without tools, and past calls tempt the model to make another.
    if not (conversation.tools or response or any(message.calls for message in conversation.messages)):
        return None
    if response and conversation.continue_last and conversation.messages[-1].content:
        raise InvalidRequest(
            f"{response.param} cannot be enforced on an answer that has already begun; leave one out",
            param=response.param,
        )
    schemas = [
        [{"name": tool.name, "parameters": tool.parameters, "strict": tool.strict} for tool in tools],
        response and vars(response),
    ]
    think_ids = tuple(map(marker_ids.get, THINK_TAGS))
    subject = subject_of(response) if response and not tools else _TOGETHER
    return AnswerSpec(json.dumps(schemas), subject, choice, tool_format, in_reasoning, think_ids)
