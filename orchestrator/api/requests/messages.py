"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from itertools import groupby

from orchestrator.api.fields import Fields
from orchestrator.api.job import Job
from orchestrator.api.requests.common import (
    EFFORTS,
    PART_SEPARATOR,
    check_tools,
    content_parts,
    part_text,
    read_effort,
    read_options,
    read_response_format,
    read_text,
    read_tool,
)
from orchestrator.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice

_TOOL_KEYS = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}


def job(body: Fields, vocab_size: int) -> Job:
    options = read_options(
        body, vocab_size, max_tokens=body.integer("max_tokens", 1), stop_key="stop_sequences"
    )
    return Job(conversation(body), options)


def conversation(body: Fields) -> Conversation:
    body.refuse({"container": None, "mcp_servers": []})
    entries = body.children("messages")
    if not entries:
        body.fail("messages", "must hold at least one message")
    system = read_text(body, "system")
    messages = [Message("system", system)] if system else []
    # In this API, neighbouring messages of one role are one turn.
    for role, turn in groupby(entries, lambda entry: entry.one_of("role", ("user", "assistant", "system"))):
        if role == "system":
            messages += [Message("system", read_text(entry, "content")) for entry in turn]
        else:
            blocks = [block for entry in turn for block in content_parts(entry)]
            messages += [_assistant_turn(blocks)] if role == "assistant" else _user_turn(blocks)
    tools, choice = (
        [_tool(entry) for entry in body.children("tools")],
        _tool_choice(body.child("tool_choice")),
    )
    check_tools(tools, choice)
    output = body.child("output_config")
    form = output.child("format") if output.has("format") else body.child("output_format")
    effort = read_effort(output, "effort")
    modes = ("enabled", "adaptive", "between_tools", "disabled")
    return Conversation(
        messages=messages,
        tools=tools,
        tool_choice=choice,
        response_format=read_response_format(form, form),
        thinking=effort != "none" and body.child("thinking").one_of("type", modes, "enabled") != "disabled",
        effort=EFFORTS[effort] if effort else None,
        continue_last=messages[-1].role == "assistant" and not messages[-1].calls,
    )


def _user_turn(blocks: list[Fields]) -> Iterator[Message]:
    if not blocks:
        yield Message("user")
    for are_results, run in groupby(blocks, lambda block: block.text("type") == "tool_result"):
        if are_results:
            yield from (Message("tool", read_text(b, "content"), call_id=b.text("tool_use_id")) for b in run)
        else:
            yield Message("user", PART_SEPARATOR.join(map(part_text, run)))


def _assistant_turn(blocks: list[Fields]) -> Message:
    thoughts, texts, calls = [], [], []
    for block in blocks:
        match block.text("type"):
            case "thinking":
                thoughts.append(block.text("thinking"))
            case "redacted_thinking":
                pass  # Another provider's, and only that provider can read it.
            case "tool_use":
                arguments = json.dumps(block.get("input", dict) or {}, ensure_ascii=False)
                calls.append(ToolCall(block.text("id"), block.require("name", str), arguments))
            case _:
                texts.append(part_text(block))
    reasoning = PART_SEPARATOR.join(thoughts) if thoughts else None
    return Message("assistant", PART_SEPARATOR.join(texts), reasoning, calls)


def _tool(entry: Fields) -> Tool:
    entry.one_of("type", ("custom",), "custom")
    return read_tool(entry, _TOOL_KEYS)


def _tool_choice(choice: Fields) -> ToolChoice:
    parallel = not choice.flag("disable_parallel_tool_use")
    match choice.one_of("type", ("auto", "any", "tool", "none"), "auto"):
        case "any":
            return ToolChoice("required", None, parallel)
        case "tool":
            return ToolChoice("required", choice.require("name", str), parallel)
        case "none":
            return ToolChoice("none", None, parallel)
    return ToolChoice("auto", None, parallel)
