"""How each generation of models spells its tags."""

from dataclasses import dataclass

MARKER = "｜DSML｜"
THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
ANSWER_MARKERS = (MARKER, THINK_OPEN, THINK_CLOSE)
"""The markers that a parser reads in an answer."""
SEPARATOR = "\n\n"
"""Stands between an answer's text and its calls, and belongs to neither."""


@dataclass(frozen=True)
class Dialect:
    """The names that follow the marker in a tag."""

    calls: str
    invoke: str
    parameter: str

    @property
    def calls_open(self) -> str:
        return f"<{MARKER}{self.calls}>"

    @property
    def calls_close(self) -> str:
        return f"</{MARKER}{self.calls}>"

    def invoke_open(self, name: str) -> str:
        return f'<{MARKER}{self.invoke} name="{name}">'

    @property
    def invoke_close(self) -> str:
        return f"</{MARKER}{self.invoke}>"

    def parameter_open(self, name: str, *, string: bool) -> str:
        return f'<{MARKER}{self.parameter} name="{name}" string="{"true" if string else "false"}">'

    @property
    def parameter_close(self) -> str:
        return f"</{MARKER}{self.parameter}>"


V32 = Dialect("function_calls", "invoke", "parameter")
V4 = Dialect("tool_calls", "invoke", "parameter")
V41 = Dialect(" calls", " invoke", " parameter")
