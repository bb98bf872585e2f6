"""The tool formats, by name, and which of them a chat template writes."""

import re

from orchestrator.chat.tool_formats.base import ToolFormat
from orchestrator.chat.tool_formats.dsml import dialects
from orchestrator.chat.tool_formats.dsml.format import DsmlFormat
from orchestrator.chat.tool_formats.tagged.format import TaggedFormat
from orchestrator.chat.tool_formats.tagged.syntax import SYNTAXES
from orchestrator.config.errors import ConfigError, InvalidRequest

_ALL: list[ToolFormat] = [
    DsmlFormat(dialects.V4),
    DsmlFormat(dialects.V32),
    DsmlFormat(dialects.V41),
    *map(TaggedFormat, SYNTAXES),
]
TOOL_FORMATS = {tool_format.name: tool_format for tool_format in _ALL}
DEFAULT_TOOL_FORMAT = TOOL_FORMATS["dsml"]
"""For a recorded answer, where no checkpoint tells the format."""
AUTO = "auto"
NAMES = ", ".join(sorted(TOOL_FORMATS))


def named_tool_format(name: str) -> ToolFormat | None:
    """None for `auto`. Raises `ConfigError`."""
    if name != AUTO and name not in TOOL_FORMATS:
        raise ConfigError(f"tool_format {name!r} is unknown; use {AUTO}, or one of {NAMES}")
    return TOOL_FORMATS.get(name)


def choose_tool_format(name: str, template: str) -> ToolFormat | None:
    """The named format or, for `auto`, the one that the source of a chat template writes, if it is known."""
    written = (syntax.name for syntax in SYNTAXES if all(sign in template for sign in syntax.signs))
    return named_tool_format(name) or TOOL_FORMATS.get(next(written, AUTO))


def tool_format_of_output(output: str) -> ToolFormat:
    """The format whose first call comes earliest in a recorded answer."""
    starts = {DEFAULT_TOOL_FORMAT.banned.pattern: DEFAULT_TOOL_FORMAT.name}
    starts |= {syntax.recorded: syntax.name for syntax in SYNTAXES}
    found = [(at.start(), name) for start, name in starts.items() if (at := re.search(start, output))]
    return TOOL_FORMATS[min(found)[1]] if found else DEFAULT_TOOL_FORMAT


def no_tool_format(param: str = "tools") -> InvalidRequest:
    return InvalidRequest(
        "This model's chat template shows no known format for tool calls, so the request can hold no tools, "
        f"calls or results. Leave them out, or start the server with --tool-format and one of: {NAMES}.",
        param=param,
        code="unsupported_parameter",
    )
