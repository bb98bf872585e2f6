"""Finds out what a template can write, by trying it. It may refuse what it cannot, or silently skip it."""

from dataclasses import dataclass
from typing import Any, get_args

from jinja2 import TemplateError

from orchestrator.chat.conversation import EffortName
from orchestrator.chat.template.jinja import JinjaTemplate

NO_PARAMETERS = {"type": "object", "properties": {}}
_EFFORTS: tuple[EffortName, ...] = tuple(filter(None, get_args(EffortName)))


@dataclass(frozen=True)
class Abilities:
    tools: bool
    """Whether it shows the tools, past calls and their results."""
    none_for_tools: bool
    """Whether `tools` may be none. A template for tools alone needs a list."""
    bare_tools: bool
    """Whether a tool may lack a description and parameters."""
    null_type: bool
    """Whether a parameter's `type` may be or include `null`, on which Hermes's template never ends."""
    parallel_calls: bool
    call_ids: bool
    """Whether it writes a call's id."""
    system: bool
    several_systems: bool
    """At the start."""
    later_system: bool
    adjacent_users: bool
    efforts: tuple[EffortName, ...]
    """The values that it takes for `reasoning_effort`, from the least."""

    def nearest_effort(self, asked: EffortName) -> EffortName | None:
        """Of two that are as near, the higher. `none` is like no other."""
        alike = [effort for effort in reversed(self.efforts) if (effort == "none") == (asked == "none")]
        return min(
            alike, key=lambda effort: abs(_EFFORTS.index(effort) - _EFFORTS.index(asked)), default=None
        )


def abilities_of(template: JinjaTemplate) -> Abilities:
    def shows(
        messages: list[dict[str, Any]], function: dict[str, Any] | None, *more: str, **variables: str
    ) -> bool:
        tools = function and [{"type": "function", "function": function}]
        try:
            text = template.render(
                {"messages": messages, "tools": tools, "add_generation_prompt": True, **variables}
            )
        except TemplateError:
            return False
        return all(word in text for word in (*(message["content"] for message in messages), *more))

    def chat(*roles: str) -> list[dict[str, Any]]:
        return [{"role": role, "content": f"sample_text_{i}"} for i, role in enumerate(roles)]

    def loop(count: int) -> list[dict[str, Any]]:
        ids = [f"sampleid{i}" for i in range(count)]
        called = {"name": "sample_tool", "arguments": {"place": "sample_value"}}
        calls = [{"id": call_id, "type": "function", "function": called} for call_id in ids]
        results = [
            {"role": "tool", "content": f"sample_result_{i}", "tool_call_id": call_id}
            for i, call_id in enumerate(ids)
        ]
        return [*chat("user"), {"role": "assistant", "content": "", "tool_calls": calls}, *results]

    place = {"type": "string", "description": "Where."}
    nullable = place | {"type": ["string", "null"]}
    parameters = {"type": "object", "properties": {"place": place}, "required": ["place"]}
    tool: dict[str, Any] = {
        "name": "sample_tool",
        "description": "sample_description",
        "parameters": parameters,
    }
    tools = shows(loop(1), tool, "sample_description", "sample_value")
    offered = tool if tools else None
    answer = {"role": "tool", "content": "", "tool_call_id": ""}
    return Abilities(
        tools=tools,
        none_for_tools=shows(chat("user"), None),
        bare_tools=shows(chat("user"), {"name": "sample_tool"}),
        null_type=shows(
            chat("user"), tool | {"parameters": parameters | {"properties": {"place": nullable}}}
        ),
        parallel_calls=shows(loop(2), tool),
        call_ids=shows([*loop(1)[:-1], answer], tool, "sampleid0"),
        system=shows(chat("system", "user"), offered),
        several_systems=shows(chat("system", "system", "user"), offered),
        later_system=shows(chat("system", "user", "system", "assistant", "system", "user"), offered),
        adjacent_users=shows(chat("user", "user"), offered),
        efforts=tuple(effort for effort in _EFFORTS if shows(chat("user"), offered, reasoning_effort=effort)),
    )
