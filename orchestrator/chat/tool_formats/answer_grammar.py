"""The grammar that holds a whole answer to its request's tools and response format, in any tool format."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from orchestrator.chat.conversation import Conversation, ResponseFormat, Tool, ToolChoice
from orchestrator.chat.grammar import cost
from orchestrator.chat.grammar.lark import check, either
from orchestrator.chat.grammar.response import enforced_format, response_rule, subject_of, writer_for
from orchestrator.chat.grammar.spec import Announce, Subject, working_on
from orchestrator.chat.tool_formats.base import ToolFormat
from orchestrator.chat.tool_formats.prose_rules import ProseRules
from orchestrator.config.errors import InvalidRequest

_TOGETHER = Subject("the request's schemas together", "tools")


@dataclass(frozen=True)
class AnswerSpec:
    """See `GrammarSpec`."""

    schemas: str
    """As JSON: the tools that may be called, and the response's format."""
    subject: Subject
    choice: ToolChoice
    tool_format: ToolFormat
    in_reasoning: bool
    may_open: bool
    tag_ids: tuple[tuple[str, int], ...]
    """Of the tags that are single tokens, which llguidance never matches as text."""

    def build(self, announce: Announce) -> str:
        functions, fields = json.loads(self.schemas)
        response = ResponseFormat(**fields) if fields else None
        tools, banned = [Tool(function) for function in functions], self.tool_format.banned
        lark = writer_for(self.schemas)
        tokens = {tag: f"<[{token}]>" for tag, token in self.tag_ids}
        prose = ProseRules(lark, self.tool_format, tokens)
        may_speak = self.choice.mode != "required"

        parts: list[tuple[int, Subject]] = []

        def part(subject: Subject, schema: Any) -> AbstractContextManager[None]:
            weights = cost.weights(schema)
            subject = subject._replace(blame=cost.blame(weights))
            parts.append((weights.total(), subject))
            return working_on(subject, announce)

        answers: list[str] = []
        endings: list[str] = []
        """What may follow a think tag that the prose quotes as a token."""
        if may_speak and response:
            with part(subject_of(response), response.schema):
                answers.append(response_rule(lark, response, banned, prose.think))
        elif may_speak:
            # An agent that gets reasoning and nothing else stops without a word.
            answers.append(prose.not_blank if tools and (self.in_reasoning or self.may_open) else prose.first)
            endings.append(prose.later)
        if tools:
            frame, calls = self.tool_format.frame(lark, tokens), []
            for tool in tools:
                with part(Subject(f"the schema of the tool {tool.name[:256]!r}", "tools"), tool.parameters):
                    calls.append(frame.call(tool, enforced=tool.strict or not may_speak))
            call = lark.rule(" | ".join(calls))
            parallel = self.choice.parallel and self.choice.name is None
            answers.append(frame.block(call, prose=prose.first if endings else None, parallel=parallel))
            if endings and prose.quoting:
                endings.append(frame.block(call, prose=prose.later, parallel=parallel))
            # The lexer never backs up, so it could not tell a bare call from a response in JSON.
            if self.tool_format.bare_call and not (may_speak and response):
                answers.append(call)
        if endings and prose.quoting:
            answers.append(f"{prose.quoting} {either(endings)}")

        reasoning = ""
        if self.in_reasoning:
            reasoning = prose.reasoning(opened=True)
        elif self.may_open:
            reasoning = f"({prose.reasoning(opened=False)})?"
        grammar = lark.text(f"{reasoning} {either(answers)}")
        whole = max(parts)[1] if parts else self.subject
        if len(parts) > 1:
            whole = whole._replace(name=f"{_TOGETHER.name}, of which the costliest is {whole.name}")
        with working_on(whole, announce):
            check(grammar, [*(tool.parameters for tool in tools), response and response.schema])
        return grammar


def answer_spec(
    conversation: Conversation,
    tool_format: ToolFormat,
    *,
    in_reasoning: bool,
    marker_ids: Mapping[str, int],
    may_open: bool = False,
) -> AnswerSpec | None:
    """None where there is nothing to enforce. Raises `InvalidRequest`.

    With `may_open`, the model may start with a think block that the prompt has not opened.
    """
    choice, response = conversation.tool_choice, enforced_format(conversation)
    tools = [tool for tool in conversation.tools if choice.allows(tool.name)]
    if choice.mode == "required" and not tools:
        raise InvalidRequest("tool_choice demands a call, but no such tool is in tools", param="tool_choice")
    # Agents ask for titles and summaries without tools, and past calls tempt the model to make another.
    if not (conversation.tools or response or any(message.calls for message in conversation.messages)):
        return None
    schemas = [
        [{"name": tool.name, "parameters": tool.parameters, "strict": tool.strict} for tool in tools],
        response and vars(response),
    ]
    tag_ids = tuple(
        (tag, marker_ids[tag]) for tag in tool_format.markers if tag[0] == "<" and tag in marker_ids
    )
    subject = subject_of(response) if response and not tools else _TOGETHER
    return AnswerSpec(json.dumps(schemas), subject, choice, tool_format, in_reasoning, may_open, tag_ids)
