"""The frame of any `Syntax` for a grammar: the rules for a block of calls, and for each call's arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.chat.conversation import Tool
from orchestrator.chat.grammar.json_rules import JsonRules
from orchestrator.chat.grammar.lark import (
    MAX_UNORDERED,
    Banned,
    LarkWriter,
    Unenforceable,
    either,
    literal,
    regex,
)
from orchestrator.chat.grammar.schema_shapes import OBJECT_KEYWORDS, Schema, is_plain_object
from orchestrator.chat.tool_formats.tagged.patterns import after_value
from orchestrator.chat.tool_formats.tagged.syntax import JsonCall, Parameters, Syntax
from orchestrator.chat.tool_formats.tagged.value_rules import NO_CHARACTER, ValueRules
from orchestrator.chat.tool_formats.value_types import ValueTypes
from orchestrator.config.errors import InvalidRequest

_LETTER = r'[^"\\<>\x00-\x20]'
_NAME = rf'{_LETTER}([^"\\<>\x00-\x1f]{{0,254}}{_LETTER})?'
"""The names that every format can hold."""

_BREAK = literal("\n") + "?"
"""Releases of one family differ in where they break lines."""
_BREAKS = regex(r"\n{0,2}")


class TaggedFrame:
    """See `GrammarFrame`."""

    def __init__(self, lark: LarkWriter, syntax: Syntax, tokens: Mapping[str, str]) -> None:
        self._lark = lark
        self._syntax = syntax
        self._tokens = tokens
        close = syntax.parameters.value.close if syntax.parameters else None
        # A model that writes one of these in a raw value has forgotten to close it.
        endings = [close, *after_value(syntax)] if close else []
        quotable = [token for tag, token in tokens.items() if tag not in endings]
        self._quotable = lark.rule(either(quotable)) if quotable else None
        self._banned = Banned(re.escape(close) if close else r"\x00", NO_CHARACTER)
        self._any_json = self._json_rules({}, strict=False)
        self._values = ValueRules(lark, syntax, tokens, self._quotable) if syntax.parameters else None

    def call(self, tool: Tool, *, enforced: bool) -> str:
        if not _is_name(tool.name):
            raise InvalidRequest(
                f"The tool {tool.name[:80]!r} cannot be called: give it a name of 1 to 256 characters, "
                "with no double quote, backslash, angle bracket or line break, and no space at either end",
                param="tools",
            )
        body = self._syntax.body
        arguments = (self._fitting_arguments(tool) if enforced else None) or self._any_arguments(tool)
        if isinstance(body, JsonCall):
            head = literal(f'{{"name": "{tool.name}", "{body.key}": ')
            return " ".join([self._lark.terminal(f"{_BREAKS} {head}"), arguments, literal("}")])
        name = literal(body.prefix + tool.name) + (" " + regex(r":\d{1,6}") if body.numbered else "")
        return f"{self._lark.terminal(name)} {self._tag(body.name_end)} {_BREAK} {arguments}"

    def block(self, call: str, *, prose: str | None, parallel: bool) -> str:
        syntax, lark = self._syntax, self._lark
        wrap, unwrap = map(self._tag, syntax.wrapper)
        opening, closing = map(self._tag, syntax.call)
        if closing:  # Parameters end with a break of their own.
            call = lark.rule(f"{call} {'' if syntax.parameters else _BREAK} {closing}")
        between = f"{unwrap} {_BREAK} {wrap} {_BREAK}" if syntax.wraps_each else ""
        calls = f"{call} {_BREAK}"
        if parallel and syntax.parallel:
            calls += f" ({between} {opening} {call} {_BREAK})*"
        if not wrap:
            return f"{self._start(prose, syntax.call.open)} {calls}"
        starts = [f"{self._start(prose, syntax.wrapper.open)} {_BREAK} {opening}"]
        if prose and syntax.wraps_each:  # Such models often leave the wrapper's opening tag out.
            starts.append(self._start(prose, syntax.call.open))
        return f"{either(starts)} {calls} {unwrap} {_BREAK}"

    def _start(self, prose: str | None, tag: str) -> str:
        before = prose or _BREAKS
        starts = [f"{before} {self._tokens[tag]}"] if tag in self._tokens else []
        if prose or not starts:
            # In prose, a tag that is spelled in pieces opens a call too, as it does for the parser.
            starts.append(self._lark.terminal(f"{before} {literal(tag)}"))
        return either(starts)

    def _tag(self, text: str) -> str:
        return self._tokens.get(text) or (literal(text) if text else "")

    def _json_rules(self, schema: Any, *, strict: bool) -> JsonRules:
        return JsonRules(self._lark, schema, strict=strict, banned=self._banned, think=self._quotable)

    def _any_arguments(self, tool: Tool) -> str:
        """Any arguments in any order, but none of the first declared parameters twice."""
        types, tags = ValueTypes(tool.parameters), self._syntax.parameters
        names = [name for name in types.declared.schemas if not tags or _is_name(name)][:MAX_UNORDERED]
        if not tags:
            shape = {"properties": dict.fromkeys(names, True), "additionalProperties": True}
            return self._any_json.object(shape)

        def readable(name: str) -> Any:
            """Where the parser expects JSON, anything else would be malformed."""
            allowed = types.of_parameter(name)
            return True if "string" in allowed else {"type": sorted(allowed)}

        shape = {"properties": {name: readable(name) for name in names}, "additionalProperties": readable("")}
        return self._parameters(self._any_json, ValueTypes({}), shape, tags)

    def _fitting_arguments(self, tool: Tool) -> str | None:
        """Raises `Unenforceable` for a strict tool, where another gets None."""
        rules = self._json_rules(tool.parameters, strict=tool.strict)
        types = ValueTypes(tool.parameters)
        objects = [
            branch | {"type": "object"}
            for branch in rules.branches(tool.parameters or {"properties": {}})
            if "object" in types.of({"type": branch.get("type", "object")})
        ]
        try:
            if not objects:
                raise Unenforceable("its parameters are not an object")
            return either([self._object(rules, types, branch) for branch in objects])
        except Unenforceable:
            if tool.strict:
                raise
            return None

    def _object(self, rules: JsonRules, types: ValueTypes, schema: Schema) -> str:
        tags = self._syntax.parameters
        if not tags:
            # `value` would take empty `properties` for any arguments, where a tool means none.
            return rules.object(schema) if is_plain_object(schema) else rules.value(schema)
        if not rules.strict:
            schema = {key: schema[key] for key in OBJECT_KEYWORDS & schema.keys()}
        if not is_plain_object(schema):
            others = ", ".join(f"`{key}`" for key in sorted(schema.keys() - OBJECT_KEYWORDS))
            raise Unenforceable(f"parameters in tags cannot be held to {others or 'its `properties`'}")
        return self._parameters(rules, types, schema, tags)

    def _parameters(self, rules: JsonRules, types: ValueTypes, schema: Schema, tags: Parameters) -> str:
        lark, values = self._lark, self._values
        assert values

        def parameter(name: str, value: str) -> str:
            if tags.key.open in self._tokens or tags.key.close in self._tokens:
                key = f"{self._tag(tags.key.open)} {lark.terminal(name)} {self._tag(tags.key.close)}"
            else:
                key = lark.terminal(f"{literal(tags.key.open)} {name} {literal(tags.key.close)}")
            opening = f"{_BREAK} {self._tag(tags.value.open)}" if tags.value.open else ""
            return lark.rule(f"{key} {opening} {value} {_BREAK}")

        def member(name: str, part: Any) -> str:
            try:
                if not _is_name(name):
                    raise Unenforceable("no tag can hold its name")
                return parameter(literal(name), values.value(rules, types, part))
            except Unenforceable as error:
                raise Unenforceable(f"parameter {name!r}: {error}") from None

        def extra(taken: Sequence[str], part: Any) -> str:
            name = regex(f"{_LETTER}+") + (f" & ~{either(map(literal, taken))}" if taken else "")
            return parameter(f"({name})", values.value(rules, types, part))

        return rules.members(schema, member, extra, "")


def _is_name(name: str) -> bool:
    return name == name.strip() and re.fullmatch(_NAME, name) is not None
