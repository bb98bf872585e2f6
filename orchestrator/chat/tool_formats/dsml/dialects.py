"""How each release of DeepSeek's models spells its tags."""

from dataclasses import dataclass

BAR = "｜"
MARKER = f"{BAR}DSML{BAR}"
SEPARATOR = "\n\n"
"""Stands between an answer's text and its calls, and belongs to neither."""


@dataclass(frozen=True)
class Dialect:
    """A tool format's name, then the words that follow the marker in its tags."""

    name: str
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


V32 = Dialect("dsml-v32", "function_calls", "invoke", "parameter")
V4 = Dialect("dsml", "tool_calls", "invoke", "parameter")
V41 = Dialect("dsml-v41", " calls", " invoke", " parameter")
