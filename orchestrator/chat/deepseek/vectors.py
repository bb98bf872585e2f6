"""Checks a profile against the test vectors that a model folder ships in `encoding/tests`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any, get_args

from orchestrator.chat.conversation import Conversation, Effort, Message, Tool, ToolCall
from orchestrator.chat.deepseek import wording
from orchestrator.chat.deepseek.encoder import encode, tool_section
from orchestrator.chat.deepseek.profiles import Profile
from workers.checkpoint.files import CheckpointError

log = logging.getLogger(__name__)

_ROLES = {"developer": "user"} | {r: r for r in ("system", "user", "assistant", "tool", "latest_reminder")}
"""In a vector, `developer` is a user turn that may carry tools. It is not OpenAI's role of that name."""
_CONTEXT = 60


class _NotServed(Exception):
    """The vector is about something that no request to Baton can ask for."""


def check_vectors(folder: Path, profile: Profile) -> int:
    """How many of the folder's vectors were checked. Raises `CheckpointError` at the first difference."""
    checked = 0
    for source in sorted(folder.glob("test_input*.json")):
        target = source.with_name(source.stem.replace("input", "output") + ".txt")
        try:
            expected = target.read_text("utf-8-sig").removesuffix("\n")
            readings = [_transcript(c, profile) for c in _readings(json.loads(source.read_bytes()), profile)]
        except _NotServed as reason:
            log.warning("Skipped the test vector %s: Baton does not serve %s.", source, reason)
            continue
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"The test vector {source} cannot be read ({type(error).__name__}: {error}). "
                "Download the model's encoding folder again."
            ) from error
        if expected not in readings:
            raise CheckpointError(
                f"The prompt profile {profile.name} differs from the model's test vector {target} "
                f"{_difference(expected, readings)}. Pass the model's own profile with --profile."
            )
        checked += 1
    return checked


def _readings(vector: Any, profile: Profile) -> Iterator[Conversation]:
    """The conversation in each mode that the vector leaves open: most state theirs only in a test script."""
    case = vector if isinstance(vector, dict) else {"messages": vector}
    mode, effort = case.get("thinking_mode"), case.get("reasoning_effort")
    if case.get("context") or effort not in (None, *get_args(Effort)):
        raise _NotServed("a separate context or a numeric effort")
    items: list[dict[str, Any]] = case["messages"]
    tools_in_messages = any(item.get("tools") for item in items)
    conversation = Conversation(
        [_message(item, items[i - 1] if i else {}, profile) for i, item in enumerate(items)],
        tools=_tools(case),
        drop_thinking=not (tools_in_messages and profile.tools_keep_reasoning),
    )
    if mode != "chat":
        yield replace(conversation, effort=effort)
        # Left to itself, the encoder of a V4 checkpoint writes no effort paragraph, unlike DeepSeek's API.
        yield replace(conversation, effort=effort or "low")
    if mode != "thinking":
        yield replace(conversation, thinking=False)


def _message(item: dict[str, Any], before: dict[str, Any], profile: Profile) -> Message:
    content = item.get("content") or ""
    if not isinstance(content, str) or item.get("content_blocks"):
        raise _NotServed("images or other content blocks")
    if item.get("task") not in (None, "action") or item.get("wo_eos") or item.get("response_format"):
        raise _NotServed("tasks or options of a single message")
    # Only the text is compared, so what requests have no field for can be written into the content.
    if item.get("tools"):
        content += "".join(tool_section(_tools(item), profile))
    if before.get("task"):
        content = wording.ACTION + content
    return Message(
        _ROLES[item["role"]],  # type: ignore[arg-type]
        content,
        item.get("reasoning_content"),
        [_call(call) for call in item.get("tool_calls") or ()],
        item.get("tool_call_id", ""),
    )


def _call(call: dict[str, Any]) -> ToolCall:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return ToolCall(
        call.get("id", ""), name, arguments if isinstance(arguments, str) else json.dumps(arguments)
    )


def _tools(holder: dict[str, Any]) -> list[Tool]:
    return [Tool(tool["function"]) for tool in holder.get("tools") or ()]


def _transcript(conversation: Conversation, profile: Profile) -> str:
    """A vector that ends with an answer opens no further one."""
    text = encode(conversation, profile).text
    if conversation.messages[-1].role == "assistant":
        return text[: text.rindex(wording.EOS) + len(wording.EOS)]
    return text


def _difference(expected: str, readings: list[str]) -> str:
    at, closest = max((len(commonprefix([expected, text])), text) for text in readings)  # noqa: RUF071
    line = expected.count("\n", 0, at) + 1
    around = slice(max(0, at - _CONTEXT), at + _CONTEXT)
    return f"in line {line}: the model expects {expected[around]!r} but Baton writes {closest[around]!r}"
