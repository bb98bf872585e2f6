"""How each family of models spells its calls, as data."""

from dataclasses import dataclass
from typing import NamedTuple


class Tags(NamedTuple):
    open: str = ""
    close: str = ""


_NO_TAGS = Tags()


@dataclass(frozen=True)
class JsonCall:
    """A call is one JSON object, with the tool's `name` and its arguments under `key`."""

    key: str
    bare: bool = False
    """Whether a call that starts the answer needs no tag."""


@dataclass(frozen=True)
class Parameters:
    """Each argument is a key and a value in tags. A string is verbatim, and any other value is JSON."""

    key: Tags
    value: Tags
    padding: str = ""
    """Stands on both sides of a value, and is no part of it."""
    python_constants: bool = False
    """Whether the template writes `True`, `False` and `None`."""


@dataclass(frozen=True)
class NamedCall:
    """A call is the tool's name, and then its arguments."""

    name_end: str = ""
    prefix: str = ""
    numbered: bool = False
    """Whether a colon and a number follow the name."""
    parameters: Parameters | None = None
    """None where the arguments are one JSON object."""


@dataclass(frozen=True)
class Syntax:
    name: str
    signs: tuple[str, ...]
    """A chat template that holds all of these writes this format."""
    recorded: str
    """A pattern for the start of a call, which tells this format from the others in a recorded answer."""
    call: Tags
    body: JsonCall | NamedCall
    wrapper: Tags = _NO_TAGS
    wraps_each: bool = False
    """Whether each call has a wrapper of its own, rather than all of them one."""
    parallel: bool = True
    """Whether the template can write several calls in one message."""

    @property
    def parameters(self) -> Parameters | None:
        return self.body.parameters if isinstance(self.body, NamedCall) else None

    @property
    def tags(self) -> tuple[str, ...]:
        inner = (*self.parameters.key, *self.parameters.value) if self.parameters else ()
        name_end = self.body.name_end if isinstance(self.body, NamedCall) else ""
        return tuple(tag for tag in (*self.wrapper, *self.call, name_end, *inner) if tag.startswith("<"))

    @property
    def markup(self) -> tuple[str, ...]:
        """The tags that prose never holds."""
        return tuple(tag for tag in self.tags if tag not in _COMMON_XML)


_COMMON_XML = ("</function>", "</parameter>")
_TOOL_CALL = Tags("<tool_call>", "</tool_call>")

QWEN3_CODER = Syntax(
    "qwen3-coder",
    signs=("<tool_call>", "<function=", "<parameter="),
    recorded=r"(<tool_call>\s*)?<function=",
    wrapper=_TOOL_CALL,
    wraps_each=True,
    call=Tags("<function=", "</function>"),
    body=NamedCall(
        name_end=">",
        parameters=Parameters(
            Tags("<parameter=", ">"), Tags("", "</parameter>"), padding="\n", python_constants=True
        ),
    ),
)
GLM = Syntax(
    "glm",
    signs=("<tool_call>", "<arg_key>", "<arg_value>"),
    recorded=r"<tool_call>\s*\w",
    call=_TOOL_CALL,
    body=NamedCall(
        parameters=Parameters(Tags("<arg_key>", "</arg_key>"), Tags("<arg_value>", "</arg_value>"))
    ),
)
HERMES = Syntax(
    "hermes",
    signs=("<tool_call>", '"arguments"'),
    recorded=r"<tool_call>\s*(\{|\Z)",
    call=_TOOL_CALL,
    body=JsonCall("arguments"),
)
KIMI_K2 = Syntax(
    "kimi-k2",
    signs=("<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"),
    recorded=r"<\|tool_call",
    wrapper=Tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call=Tags("<|tool_call_begin|>", "<|tool_call_end|>"),
    body=NamedCall(name_end="<|tool_call_argument_begin|>", prefix="functions.", numbered=True),
)
LLAMA3 = Syntax(
    "llama3",
    signs=("<|start_header_id|>", "ipython", '"parameters": '),
    recorded=r'<\|python_tag\|>|\A\s*\{\s*"(name|type)"',
    call=Tags("<|python_tag|>"),
    body=JsonCall("parameters", bare=True),
    parallel=False,
)

SYNTAXES = (QWEN3_CODER, GLM, HERMES, KIMI_K2, LLAMA3)
"""The first whose signs a template holds is its format."""
