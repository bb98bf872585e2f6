"""A `Syntax` as a `ToolFormat`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.grammar.lark import Banned, LarkWriter
from orchestrator.chat.think import THINK_TAGS
from orchestrator.chat.tool_formats.tagged.grammar import TaggedFrame
from orchestrator.chat.tool_formats.tagged.parser import TaggedParser
from orchestrator.chat.tool_formats.tagged.patterns import bare_heads
from orchestrator.chat.tool_formats.tagged.syntax import JsonCall, Syntax


@dataclass(frozen=True)
class TaggedFormat:
    syntax: Syntax

    @property
    def name(self) -> str:
        return self.syntax.name

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.syntax.tags, *THINK_TAGS)

    @property
    def banned(self) -> Banned:
        return Banned("|".join(map(re.escape, self.syntax.markup)), "<")

    @property
    def bare_call(self) -> str | None:
        body = self.syntax.body
        if isinstance(body, JsonCall) and body.bare:
            return "|".join(map("".join, bare_heads(gap=r"[ \t\r\n]*", name=r'[^"\\]*')))
        return None

    def parser(self, tools: Sequence[Tool], choice: ToolChoice, *, in_reasoning: bool) -> TaggedParser:
        return TaggedParser(self.syntax, tools, choice, in_reasoning=in_reasoning)

    def frame(self, lark: LarkWriter, tokens: Mapping[str, str]) -> TaggedFrame:
        return TaggedFrame(lark, self.syntax, tokens)
