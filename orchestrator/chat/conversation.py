"""The one form of a chat request, into which every API translates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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


def as_reminder(text: str) -> str:
    """A later system message, as DeepSeek's API puts it in the user's turn."""
    return f"<system-reminder>\n{text}\n</system-reminder>"


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    """With `required`: the one tool to call."""
    parallel: bool = True
    allowed: frozenset[str] | None = None
    """The tools that may be called, if not all. The prompt still lists all, so it stays cached."""

    def allows(self, name: str) -> bool:
        listed = self.allowed is None or name in self.allowed
        return self.mode != "none" and self.name in (None, name) and listed


@dataclass(frozen=True)
class ResponseFormat:
    """The answer must match `regex` or `ebnf`, or else be JSON: any object, or what fits `schema`."""

    schema: Mapping[str, Any] | None = None
    strict: bool = True
    """Whether a schema that cannot be enforced whole is refused."""
    regex: str | None = None
    ebnf: str | None = None
    """In the dialect GBNF."""
    param: str = "response_format"
    """The request's field, for a refusal."""

    @property
    def is_json(self) -> bool:
        return self.regex is None and self.ebnf is None


Effort = Literal["low", "high", "max"]
"""DeepSeek's three."""
EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra", ""]
"""What a caller may ask for, from the least."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    response_format: ResponseFormat | None = None
    thinking: bool = True
    effort: Effort | None = None
    """None is the model's default."""
    effort_name: EffortName = ""
    """The caller's own word, for a chat template."""
    drop_thinking: bool = True
    """Whether reasoning before the last user turn is left out, where the format allows that."""
    continue_last: bool = False
    """Continue the last message, an assistant's, rather than open a new answer."""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The caller's variables for a chat template."""
