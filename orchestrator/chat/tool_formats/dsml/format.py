"""DSML as a `ToolFormat`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.grammar.lark import Banned, LarkWriter, either
from orchestrator.chat.think import THINK_TAGS
from orchestrator.chat.tool_formats.dsml.dialects import BAR, MARKER, Dialect
from orchestrator.chat.tool_formats.dsml.grammar import DsmlFrame
from orchestrator.chat.tool_formats.dsml.parser import DsmlParser
from orchestrator.chat.tool_formats.dsml.tags import DSML_START


@dataclass(frozen=True)
class DsmlFormat:
    """Its grammar enforces one dialect, while its parser reads them all."""

    dialect: Dialect
    markers = (MARKER, *THINK_TAGS)
    banned = Banned(DSML_START, BAR)
    bare_call = None

    @property
    def name(self) -> str:
        return self.dialect.name

    def parser(self, tools: Sequence[Tool], choice: ToolChoice, *, in_reasoning: bool) -> DsmlParser:
        return DsmlParser(tools, choice, in_reasoning=in_reasoning)

    def frame(self, lark: LarkWriter, tokens: Mapping[str, str]) -> DsmlFrame:
        return DsmlFrame(lark, self.dialect, either(tokens.values()) if tokens else None)
