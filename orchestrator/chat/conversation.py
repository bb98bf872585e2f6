"""The one form of a chat request, into which every API translates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Tool:
    function: Mapping[str, Any]
    """OpenAI's `function` object, in the caller's key order."""

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self.function.get("parameters") or {}

    @property
    def strict(self) -> bool:
        return self.function.get("strict") is True


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the caller sent them: usually a JSON object, but maybe empty or not JSON."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool", "latest_reminder"]
    content: str = ""
    reasoning: str | None = None
    """None where the caller sent none."""
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    """The call that a `tool` message answers."""


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    """With `required`: the one tool to call."""
    parallel: bool = True


@dataclass(frozen=True)
class ResponseFormat:
    """The answer must be JSON: any object, or one that fits `schema`."""

    schema: Mapping[str, Any] | None = None


Effort = Literal["low", "high", "max"]


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    response_format: ResponseFormat | None = None
    thinking: bool = True
    effort: Effort | None = None
    """None is the model's default."""
    drop_thinking: bool = True
    """Whether reasoning before the last user turn is left out, where the format allows that."""
    continue_last: bool = False
    """Continue the last message, an assistant's, rather than open a new answer."""
    template_arguments: frozenset[str] = frozenset()
    """The names of the caller's other variables for a chat template. A template that reads one refuses it."""
