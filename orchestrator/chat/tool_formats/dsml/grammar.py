"""The grammar that holds a whole answer to its request's tools and response format."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from orchestrator.chat.conversation import Conversation, ToolChoice
from orchestrator.chat.grammar.json_rules import JsonRules
from orchestrator.chat.grammar.lark import (
    Lark,
    OverBudget,
    Unenforceable,
    check,
    either,
    lacking,
    literal,
    regex,
)
from orchestrator.chat.tool_formats.dsml.call_rules import NAME, CallRules
from orchestrator.chat.tool_formats.dsml.dialects import THINK_CLOSE, THINK_OPEN, Dialect
from orchestrator.chat.tool_formats.dsml.markup import ANY_MARKER, DSML_START, THINK_TAG
from orchestrator.config.errors import InvalidRequest

_MARKUP = f"{DSML_START}|{THINK_TAG}"
_BASE_BUDGET, _BUDGET_PER_CHARACTER = 1 << 20, 100
_BLANK = r"[ \t\r\n]*"


def answer_grammar(
    conversation: Conversation, dialect: Dialect, *, in_reasoning: bool, token_ids: Mapping[str, int]
) -> str | None:
    """None where there is nothing to enforce. Raises `InvalidRequest`.

    `token_ids` has the ids of the think tags that are single tokens, which llguidance never matches as text.
    """
    choice, response = conversation.tool_choice, conversation.response_format
    tools = [
        tool for tool in conversation.tools if choice.mode != "none" and choice.name in (None, tool.name)
    ]
    if choice.mode == "required" and not tools:
        raise InvalidRequest("tool_choice demands a call, but no such tool is in tools", param="tool_choice")
    # Agents ask for titles and summaries without tools, and past calls tempt the model to make another.
    if not (conversation.tools or response or any(message.calls for message in conversation.messages)):
        return None
    if response and conversation.continue_last and conversation.messages[-1].content:
        raise InvalidRequest(
            "response_format cannot be enforced on an answer that has already begun; leave one out",
            param="response_format",
        )
    schemas = [
        [(tool.name, tool.parameters, tool.strict) for tool in tools],
        response and (response.schema or {"type": "object"}),
    ]
    think_ids = token_ids.get(THINK_OPEN), token_ids.get(THINK_CLOSE)
    return _grammar(json.dumps(schemas), choice, dialect, in_reasoning, think_ids)


@lru_cache(maxsize=64)
def _grammar(
    schemas: str, choice: ToolChoice, dialect: Dialect, in_reasoning: bool, think_ids: tuple[int | None, ...]
) -> str:
    tools, response = json.loads(schemas)
    lark = Lark(_BASE_BUDGET + _BUDGET_PER_CHARACTER * len(schemas))
    think_open, think_close = (None if token is None else f"<[{token}]>" for token in think_ids)
    think_tokens = [token for token in (think_open, think_close) if token]
    text = lark.terminal(lacking(_MARKUP))
    may_speak = choice.mode != "required"

    answers = []
    if may_speak and response:
        with _refusing("the schema of response_format", "response_format"):
            answers.append(JsonRules(lark, response, strict=True, banned=_MARKUP).value(response))
    elif may_speak and tools and in_reasoning:
        # An agent that gets reasoning and nothing else stops without a word.
        answers.append(lark.terminal(f"{text} & ~{regex(_BLANK)}"))
    elif may_speak:
        answers.append(text)
    if tools:
        # Prose ends at a marker of any spelling, so that no call gets past the grammar by a slip.
        lead = f"{text} {regex('<' + ANY_MARKER)} {literal(dialect.calls + '>')}"
        if response or not may_speak:
            lead = regex(r"\n{0,2}") + " " + literal(dialect.calls_open)
        rules = CallRules(lark, dialect, either(think_tokens) if think_tokens else None)
        call = lark.rule(" | ".join(_call(rules, dialect, *tool, required=not may_speak) for tool in tools))
        calls = f"{call}+" if choice.parallel and choice.name is None else call
        answers.append(" ".join([lark.terminal(lead), literal("\n"), calls, literal(dialect.calls_close)]))

    reasoning = ""
    if in_reasoning:
        reasoning = (
            f"{text} {think_close}" if think_close else lark.terminal(f"{text} {literal(THINK_CLOSE)}")
        )
    grammar = lark.text(f"{reasoning} {either(answers)}")
    with _refusing("the request's schemas together", "tools" if tools else "response_format"):
        check(grammar)
    return grammar


def _call(rules: CallRules, dialect: Dialect, name: str, schema: Any, strict: bool, *, required: bool) -> str:
    if not re.fullmatch(NAME, name):
        raise InvalidRequest(
            f"The tool {name[:80]!r} cannot be called: give it a name of 1 to 256 characters, "
            "with no double quote, line break or full-width bar",
            param="tools",
        )
    with _refusing(f"the schema of the tool {name!r}", "tools"):
        body = rules.held(schema, strict=strict) if strict or required else rules.loose(schema)
    return " ".join([literal(dialect.invoke_open(name) + "\n"), body, literal(dialect.invoke_close + "\n")])


@contextmanager
def _refusing(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except (Unenforceable, OverBudget, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        advice = "Simplify it, or turn off strict" if param == "tools" else "Simplify it"
        raise InvalidRequest(f"Cannot enforce {subject}: {cause}. {advice}.", param=param) from None
