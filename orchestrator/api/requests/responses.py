"""OpenAI's Responses, without stored state."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from orchestrator.api.fields import Fields
from orchestrator.api.job import Job
from orchestrator.api.requests.common import (
    EFFORTS,
    PART_SEPARATOR,
    check_tools,
    openai_tool_choice,
    read_arguments,
    read_effort,
    read_options,
    read_response_format,
    read_text,
    read_tool,
)
from orchestrator.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_MAX_NAMESPACE = 256
"""A namespace's name is repeated in each of its functions' names."""
_TOOL_KEYS = {key: key for key in ("name", "description", "parameters", "strict")}
_UNSUPPORTED: dict[str, object] = {
    "conversation": None,
    "prompt": None,
    "background": False,
    "context_management": [],
    "truncation": "disabled",
    "top_logprobs": 0,
}


def job(body: Fields, vocab_size: int) -> Job:
    options = read_options(body, vocab_size, max_tokens=body.integer("max_output_tokens", 1))
    return Job(conversation(body), options)


def conversation(body: Fields) -> Conversation:
    body.refuse(_UNSUPPORTED)
    if body.has("previous_response_id"):
        problem = "is not supported, since no response is stored. Send the whole history as `input`"
        body.fail("previous_response_id", problem, "unsupported_parameter")
    if "message.output_text.logprobs" in (body.get("include", list) or ()):
        body.fail("include", "asks for logprobs, which need Chat Completions", "unsupported_value")
    if isinstance(body.require("input", object), str):
        messages = [Message("user", body.text("input"))]
    elif not (messages := list(_history(body.children("input")))):
        body.fail("input", "must hold at least one item")
    if instructions := body.text("instructions"):
        messages.insert(0, Message("system", instructions))
    tools, choice = [_tool(*entry) for entry in _functions(body)], _tool_choice(body)
    check_tools(tools, choice)
    form = body.child("text").child("format")
    effort = read_effort(body.child("reasoning"), "effort")
    return Conversation(
        messages=messages,
        tools=tools,
        tool_choice=choice,
        response_format=read_response_format(form, form),
        thinking=effort != "none",
        effort=EFFORTS[effort] if effort else None,
    )


def namespaced_names(body: Fields) -> dict[str, dict[str, str]]:
    """For each name under which the model knows a nested function, the fields that name it to the caller."""
    return {
        _flat_name(namespace.text("name"), function): {
            "namespace": namespace.text("name"),
            "name": function.text("name"),
        }
        for namespace, function in _functions(body)
        if namespace
    }


def _flat_name(namespace: str, function: Fields) -> str:
    """The model's tools are a flat list, so a namespace becomes a prefix."""
    name = function.require("name", str)
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _functions(body: Fields) -> Iterator[tuple[Fields | None, Fields]]:
    for entry in body.children("tools"):
        if entry.one_of("type", ("function", "namespace")) == "function":
            yield None, entry
        elif len(entry.text("name")) > _MAX_NAMESPACE:
            entry.fail("name", f"may have at most {_MAX_NAMESPACE} characters")
        else:
            for function in entry.children("tools"):
                function.one_of("type", ("function",))
                yield entry, function


def _tool(namespace: Fields | None, function: Fields) -> Tool:
    tool = read_tool(function, _TOOL_KEYS)
    if namespace is None:
        return tool
    flat = {**tool.function, "name": _flat_name(namespace.require("name", str), function)}
    # Said once, on the namespace's first function: on each, it would grow the prompt by their product.
    if (about := namespace.text("description")) and function.raw is namespace.raw["tools"][0]:
        flat["description"] = f"{about}{PART_SEPARATOR}{function.text('description')}".rstrip()
    return Tool(flat)


def _tool_choice(body: Fields) -> ToolChoice:
    if not isinstance(body.raw.get("tool_choice"), dict):
        return openai_tool_choice(body, None)
    named = body.child("tool_choice")
    named.one_of("type", ("function",))
    return openai_tool_choice(body, _flat_name(named.text("namespace"), named))


@dataclass
class _Turn:
    """An assistant's turn, which this API spreads over several items."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def end(self) -> Iterator[Message]:
        if self.thoughts or self.texts or self.calls:
            reasoning = PART_SEPARATOR.join(self.thoughts) if self.thoughts else None
            yield Message("assistant", PART_SEPARATOR.join(self.texts), reasoning, self.calls)
        self.thoughts, self.texts, self.calls = [], [], []


def _history(items: list[Fields]) -> Iterator[Message]:
    turn = _Turn()
    for item in items:
        kind = item.one_of("type", _ITEMS, "message")
        role = (
            item.one_of("role", ("user", "assistant", "system", "developer")) if kind == "message" else None
        )
        if kind == "reasoning":
            if turn.texts or turn.calls:
                yield from turn.end()
            parts = item.children("content") or item.children("summary")
            turn.thoughts += [part.text("text") for part in parts]
        elif kind == "function_call":
            name = _flat_name(item.text("namespace"), item)
            turn.calls.append(ToolCall(item.text("call_id"), name, read_arguments(item)))
        elif role == "assistant":
            if turn.texts and not turn.calls:
                yield from turn.end()
            turn.texts.append(read_text(item, "content"))
        else:
            yield from turn.end()
            if kind == "function_call_output":
                yield Message("tool", read_text(item, "output"), call_id=item.text("call_id"))
            else:
                yield Message("user" if role == "user" else "system", read_text(item, "content"))
    yield from turn.end()
