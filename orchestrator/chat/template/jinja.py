"""Runs a chat template as transformers does, but on text whose markers are hidden."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from orchestrator.chat.template.stand_ins import StandIns

# transformers' own tag, which encloses the spans to train on and renders nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_SEARCHES = frozenset({
    "count", "endswith", "find", "index", "partition", "removeprefix", "removesuffix", "replace",
    "rfind", "rindex", "rpartition", "rsplit", "split", "startswith",
})  # fmt: skip
"""The methods of `str` that look for their first argument."""


class JinjaTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str], stand_ins: StandIns) -> None:
        """`tokens` are the variables that name tokens, such as `bos_token`. Raises `TemplateError`."""
        environment = _Environment(stand_ins)
        parsed = _FindHidden().visit(environment.parse(_GENERATION_TAG.sub(r"\1\2with\3", source)))
        parsed.set_environment(environment)
        self.variables = frozenset(meta.find_undeclared_variables(parsed))
        """Those that it reads from outside."""
        self._template = environment.from_string(parsed, dict(tokens))

    def render(self, variables: Mapping[str, Any]) -> str:
        """Raises `TemplateError`."""
        try:
            return self._template.render(variables)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise TemplateError(f"{type(error).__name__}: {error}") from error


class _Environment(ImmutableSandboxedEnvironment):
    """Templates look for markers in messages, to drop past reasoning for one. Here they find hidden ones."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self._stand_ins = stand_ins
        self.filters |= {"tojson": self._to_json, "replace": self._replace, "found_in": self._found_in}
        self.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if args and isinstance(text, str) and function.__name__ in _SEARCHES:
            args = (self._stand_ins.as_spelled_in(text, args[0]), *args[1:])
        return super().call(context, function, *args, **kwargs)

    def _found_in(self, sought: Any, container: Any) -> bool:
        return self._stand_ins.as_spelled_in(container, sought) in container

    def _replace(self, value: Any, old: Any, new: Any, count: int | None = None) -> str:
        text = str(value)
        sought = self._stand_ins.as_spelled_in(text, str(old))
        return text.replace(sought, str(new), -1 if count is None else count)

    def _to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Jinja's own filter escapes for HTML."""
        layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
        text = json.dumps(value, ensure_ascii=False, **layout)
        if not (ensure_ascii or sort_keys):
            return text
        # Escapes and order must be those of the true characters.
        revealed = json.loads(self._stand_ins.reveal(text))
        return self._stand_ins.hide(json.dumps(revealed, ensure_ascii=ensure_ascii, **layout))


class _FindHidden(NodeTransformer):
    """Turns `a in b` into `a | found_in(b)`, since the sandbox has no hook for that operator."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        operand, *chained = node.ops
        if chained or operand.op not in ("in", "notin"):
            return node
        found = nodes.Filter(node.expr, "found_in", [operand.expr], [], None, None, lineno=node.lineno)
        return found if operand.op == "in" else nodes.Not(found, lineno=node.lineno)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
