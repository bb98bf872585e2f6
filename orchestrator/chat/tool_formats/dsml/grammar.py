"""DSML's frame for a grammar: the rules for a block of calls, and for each call's arguments."""

import re
from collections.abc import Sequence
from typing import Any

from orchestrator.chat.conversation import Tool
from orchestrator.chat.grammar.json_rules import JsonRules
from orchestrator.chat.grammar.lark import (
    MAX_UNORDERED,
    Banned,
    LarkWriter,
    Unenforceable,
    check,
    either,
    lacking,
    literal,
    regex,
)
from orchestrator.chat.grammar.schema_shapes import OBJECT_KEYWORDS, Schema, is_plain_object
from orchestrator.chat.grammar.schemas import DeclaredParameters
from orchestrator.chat.grammar.string_rules import constraints
from orchestrator.chat.tool_formats.dsml.arguments import ENVELOPES
from orchestrator.chat.tool_formats.dsml.dialects import BAR, MARKER, Dialect
from orchestrator.chat.tool_formats.dsml.tags import ANY_MARKER
from orchestrator.config.errors import InvalidRequest

_NAME = r'[^"\n｜]{1,256}'
"""The names that a tag can hold."""

_NEWLINE = literal("\n")
_BANNED_IN_VALUES = Banned(MARKER, BAR)


class DsmlFrame:
    """See `GrammarFrame`."""

    def __init__(self, lark: LarkWriter, dialect: Dialect, think: str | None) -> None:
        self._lark = lark
        self._dialect = dialect
        self._think = think
        self._raw = lark.terminal(lacking(MARKER))
        self._close = literal(dialect.parameter_close + "\n")
        self._flags_and_values: dict[str, str] = {}
        """By the rule for the value as JSON."""
        self._any_json = self._json_rules({}, strict=False)

    def call(self, tool: Tool, *, enforced: bool) -> str:
        if not re.fullmatch(_NAME, tool.name):
            raise InvalidRequest(
                f"The tool {tool.name[:80]!r} cannot be called: give it a name of 1 to 256 characters, "
                "with no double quote, line break or full-width bar",
                param="tools",
            )
        dialect, schema = self._dialect, tool.parameters
        body = (
            self._fitting_arguments(schema, strict=tool.strict) if enforced else self._any_arguments(schema)
        )
        return " ".join(
            [literal(dialect.invoke_open(tool.name) + "\n"), body, literal(dialect.invoke_close + "\n")]
        )

    def block(self, call: str, *, prose: str | None, parallel: bool) -> str:
        dialect = self._dialect
        if prose:
            # Prose ends at a marker of any spelling, so that no misspelled call gets past the grammar.
            opening = f"{prose} {regex('<' + ANY_MARKER)} {literal(dialect.calls + '>')}"
        else:
            opening = regex(r"\n{0,2}") + " " + literal(dialect.calls_open)
        calls = f"{call}+" if parallel else call
        return " ".join([self._lark.terminal(opening), _NEWLINE, calls, literal(dialect.calls_close)])

    def _any_arguments(self, schema: Any) -> str:
        """Any arguments in any order, but none of the first declared parameters twice."""
        declared = [name for name in DeclaredParameters(schema).schemas if re.fullmatch(_NAME, name)]
        shape = {"properties": dict.fromkeys(declared[:MAX_UNORDERED], True), "additionalProperties": True}
        return self._both_forms(self._any_json, shape, reserved=())

    def _fitting_arguments(self, schema: Any, *, strict: bool) -> str:
        """Arguments that fit `schema`. Raises `Unenforceable` only if `strict`."""
        rules = self._json_rules(schema, strict=strict)
        branches = rules.branches(schema or {"properties": {}})
        objects = [branch | {"type": "object"} for branch in branches if _admits(branch, "object")]
        if not objects and strict:
            raise Unenforceable("its parameters are not an object")
        forms = [self._object(rules, branch) for branch in objects]
        return either(forms) if forms else self._any_arguments(schema)

    def _json_rules(self, schema: Any, *, strict: bool) -> JsonRules:
        return JsonRules(self._lark, schema, strict=strict, banned=_BANNED_IN_VALUES, think=self._think)

    def _object(self, rules: JsonRules, schema: Schema) -> str:
        if not is_plain_object(schema):
            try:
                # Constraints across parameters can be enforced only on a body that is one JSON object.
                return f"{rules.compiled(schema)} {_NEWLINE}"
            except Unenforceable:
                if rules.strict:
                    raise
            schema = {key: schema[key] for key in OBJECT_KEYWORDS & schema.keys()}
            if not is_plain_object(schema):
                return self._any_arguments(schema)
        if not all(re.fullmatch(_NAME, name) for name in DeclaredParameters(schema).schemas):
            return f"{rules.object(schema, ENVELOPES)} {_NEWLINE}"
        return self._both_forms(rules, schema, reserved=ENVELOPES)

    def _both_forms(self, rules: JsonRules, schema: Schema, reserved: Sequence[str]) -> str:
        lark = self._lark
        before = f'<{MARKER}{self._dialect.parameter} name="'

        def member(name: str, part: Any) -> str:
            try:
                return lark.rule(literal(f'{before}{name}"') + " " + self._flag_and_value(rules, part))
            except Unenforceable as error:
                raise Unenforceable(f"parameter {name!r}: {error}") from None

        def extra(taken: Sequence[str], part: Any) -> str:
            name = regex(_NAME)
            if names := [*taken, *reserved]:
                name += f" & ~{either(map(literal, names))}"
            opening = lark.terminal(" ".join([literal(before), f"({name})", literal('"')]))
            return lark.rule(f"{opening} {self._flag_and_value(rules, part)}")

        forms = [rules.members(schema, member, extra, ""), f"{rules.object(schema, reserved)} {_NEWLINE}"]
        return lark.rule(either(forms if schema.get("required") else [*forms, _NEWLINE]))

    def _flag_and_value(self, rules: JsonRules, schema: Any) -> str:
        schema = rules.dereferenced(schema)
        value = rules.value(schema)
        if value not in self._flags_and_values:
            self._flags_and_values[value] = self._both_flags(rules, schema, value)
        return self._flags_and_values[value]

    def _both_flags(self, rules: JsonRules, schema: Any, value: str) -> str:
        forms = [" ".join([literal(' string="false">'), value, self._close])]
        if raw := [rule for branch in rules.branches(schema) if (rule := self._raw_value(rules, branch))]:
            forms.append(literal(' string="true">') + " " + either(raw))
        return self._lark.rule(" | ".join(forms))

    def _raw_value(self, rules: JsonRules, schema: Schema) -> str | None:
        """The strings that fit, each with its closing tag. Without them, the JSON form still serves."""
        keywords = schema.keys() - {"type"}
        if not _admits(schema, "string"):
            return None
        if keywords in ({"enum"}, {"const"}):
            values = schema.get("enum", [schema.get("const")])
            values = values if isinstance(values, list) else []
            texts = [literal(text) for text in values if isinstance(text, str) and MARKER not in text]
            return self._lark.terminal(f"{either(texts)} {self._close}") if texts else None
        if not keywords <= {"minLength", "maxLength", "pattern", "format"}:
            return None
        try:
            if terminals := constraints(schema, _BANNED_IN_VALUES):
                check(f"start: VALUE\nVALUE: {' & '.join(terminals)}", schema)
                return self._lark.terminal(f"({' & '.join(terminals)}) {self._close}")
        except Unenforceable:
            if rules.strict:
                return None
        end = self._lark.terminal(f"{self._raw} {self._close}")
        return f"({self._raw} {self._think})* {end}" if self._think else end


def _admits(schema: Schema, kind: str) -> bool:
    kinds = schema.get("type", kind)
    return kind in kinds if isinstance(kinds, list) else bool(kinds == kind)
