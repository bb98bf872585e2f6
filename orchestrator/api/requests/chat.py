"""OpenAI's Chat Completions, with DeepSeek's and vLLM's extensions."""

from orchestrator.api.fields import Fields
from orchestrator.api.job import Job
from orchestrator.api.requests.common import (
    EFFORTS,
    MAX_CHOICES,
    MAX_LOGPROBS,
    PART_SEPARATOR,
    check_tools,
    content_parts,
    openai_tool_choice,
    part_text,
    read_arguments,
    read_effort,
    read_options,
    read_response_format,
    read_text,
    read_tool,
)
from orchestrator.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice

_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
_REASONING_LISTS = {"reasoning_details": "text", "thinking_blocks": "thinking"}
"""Where OpenRouter's and LiteLLM's clients keep reasoning, and the field that holds each piece of it."""
_UNSUPPORTED = {
    "functions": [],
    "function_call": "none",
    "audio": None,
    "modalities": ["text"],
    "web_search_options": None,
    "chat_template": None,
    "documents": [],
    "echo": False,
}


def job(body: Fields, vocab_size: int) -> Job:
    best = body.integer("top_logprobs", 0, MAX_LOGPROBS) or 0
    if best and not body.flag("logprobs"):
        body.fail("top_logprobs", "needs `logprobs` to be true")
    options = read_options(
        body,
        vocab_size,
        max_tokens=body.integer("max_completion_tokens", 1) or body.integer("max_tokens", 1),
        n=body.integer("n", 1, MAX_CHOICES),
        logprobs=best if body.flag("logprobs") else None,
    )
    return Job(conversation(body), options)


def conversation(body: Fields) -> Conversation:
    body.refuse(_UNSUPPORTED)
    entries = body.children("messages")
    if not entries:
        body.fail("messages", "must hold at least one message")
    tools, choice = [_tool(entry) for entry in body.children("tools")], _tool_choice(body)
    check_tools(tools, choice)
    form, template = body.child("response_format"), body.child("chat_template_kwargs")
    effort = (
        read_effort(body, "reasoning_effort")
        or read_effort(body.child("reasoning"), "effort")
        or read_effort(template, "reasoning_effort")
    )
    return Conversation(
        messages=[_message(entry) for entry in entries],
        tools=tools,
        tool_choice=choice,
        response_format=read_response_format(form, form.child("json_schema")),
        thinking=_thinking(body, template, default=effort != "none"),
        effort=EFFORTS[effort] if effort else None,
        drop_thinking=body.flag("drop_thinking", template.flag("drop_thinking", True)),
        continue_last=_continues(body, entries[-1]),
    )


def _thinking(body: Fields, template: Fields, default: bool) -> bool:
    if body.child("thinking").has("type"):
        return body.child("thinking").one_of("type", ("enabled", "adaptive", "disabled")) != "disabled"
    for holder, key in ((template, "thinking"), (template, "enable_thinking"), (body, "enable_thinking")):
        if holder.has(key):
            return holder.flag(key)
    return body.child("reasoning").flag("enabled", default)


def _continues(body: Fields, last: Fields) -> bool:
    for holder, key in ((last, "prefix"), (body, "continue_final_message")):
        if holder.flag(key):
            if last.raw.get("role") != "assistant" or last.raw.get("tool_calls"):
                holder.fail(key, "needs the last message to be an assistant's, without tool calls")
            return True
    body.refuse({"add_generation_prompt": True})
    return False


def _message(entry: Fields) -> Message:
    role = entry.one_of("role", _ROLES)
    if role == "assistant":
        return _assistant_turn(entry)
    content = read_text(entry, "content")
    match role:
        case "tool":
            return Message("tool", content, call_id=entry.text("tool_call_id"))
        case "user":
            return Message("user", content)
        case "latest_reminder":
            return Message("latest_reminder", content)
    return Message("system", content)


def _assistant_turn(entry: Fields) -> Message:
    entry.refuse({"function_call": None, "audio": None})
    thoughts, texts = [], []
    for part in content_parts(entry):
        if part.text("type") in ("thinking", "reasoning"):
            thoughts.append(read_text(part, "thinking") or part.text("text"))
        elif part.text("type") != "redacted_thinking":
            texts.append(part_text(part))
    # Gateways may repeat the reasoning under several names, some of them blank.
    spellings = [entry.text(key) for key in ("reasoning_content", "reasoning") if entry.has(key)]
    spellings += [PART_SEPARATOR.join(thoughts)] if thoughts else []
    for key, field in _REASONING_LISTS.items():
        if pieces := [piece.text(field) for piece in entry.children(key) if piece.has(field)]:
            spellings.append("".join(pieces))
    return Message(
        "assistant",
        PART_SEPARATOR.join(texts) or entry.text("refusal"),
        max(spellings, key=lambda text: bool(text.strip()), default=None),
        [_call(call) for call in entry.children("tool_calls")],
    )


def _call(call: Fields) -> ToolCall:
    call.one_of("type", ("function",), "function")
    function = call.child("function")
    return ToolCall(call.text("id"), function.require("name", str), read_arguments(function))


def _tool(entry: Fields) -> Tool:
    entry.one_of("type", ("function",), "function")
    return read_tool(entry.child("function"))


def _tool_choice(body: Fields) -> ToolChoice:
    if not isinstance(body.raw.get("tool_choice"), dict):
        return openai_tool_choice(body, None)
    named = body.child("tool_choice")
    named.one_of("type", ("function",), "function")
    return openai_tool_choice(body, named.child("function").require("name", str))
