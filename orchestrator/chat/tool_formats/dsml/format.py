"""DSML as a `ToolFormat`."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.grammar.lark import Banned, LarkWriter
from orchestrator.chat.think import THINK_PATTERN, THINK_TAGS
from orchestrator.chat.tool_formats.dsml.dialects import BAR, MARKER, Dialect
from orchestrator.chat.tool_formats.dsml.grammar import DsmlFrame
from orchestrator.chat.tool_formats.dsml.parser import DsmlParser
from orchestrator.chat.tool_formats.dsml.tags import DSML_START


@dataclass(frozen=True)
class DsmlFormat:
    """Its grammar enforces one dialect, while its parser reads them all."""

    dialect: Dialect
    markers = (MARKER, *THINK_TAGS)
    banned = Banned(f"{DSML_START}|{THINK_PATTERN}", BAR)

    @property
    def name(self) -> str:
        return self.dialect.name

    def parser(self, tools: Sequence[Tool], choice: ToolChoice, *, in_reasoning: bool) -> DsmlParser:
        return DsmlParser(tools, choice, in_reasoning=in_reasoning)

    def frame(self, lark: LarkWriter, think: str | None) -> DsmlFrame:
        return DsmlFrame(lark, self.dialect, think)
