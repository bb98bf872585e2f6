"""The tool formats, by name."""

from orchestrator.chat.tool_formats.base import ToolFormat
from orchestrator.chat.tool_formats.dsml import dialects
from orchestrator.chat.tool_formats.dsml.format import DsmlFormat

_ALL: list[ToolFormat] = [
    DsmlFormat(dialects.V4),
    DsmlFormat(dialects.V32),
    DsmlFormat(dialects.V41),
]
TOOL_FORMATS = {tool_format.name: tool_format for tool_format in _ALL}
DEFAULT_TOOL_FORMAT = TOOL_FORMATS["dsml"]
"""For a recorded answer, where no checkpoint tells the format."""
