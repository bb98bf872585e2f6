"""Grammar rules for the free text of an answer: its think block, and the prose around its calls."""

from collections.abc import Mapping

from orchestrator.chat.grammar.lark import ANYTHING, LarkWriter, either, lacking, literal, regex
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN, THINK_PATTERN, THINK_TAGS
from orchestrator.chat.tool_formats.base import ToolFormat

_BLANK = r"[ \t\r\n]*"


class ProseRules:
    def __init__(self, lark: LarkWriter, tool_format: ToolFormat, tokens: Mapping[str, str]) -> None:
        self._lark = lark
        self._tokens = tokens
        self._markup = markup = tool_format.banned.pattern
        think_tokens = [tokens[tag] for tag in THINK_TAGS if tag in tokens]
        self.think = either(think_tokens) if think_tokens else None
        """A rule for the think tags that are single tokens."""
        self.later = lark.terminal(lacking(markup))
        """A terminal for the prose after `quoting`."""
        openings = "|".join(filter(None, [THINK_PATTERN, tool_format.bare_call]))
        self.first = lark.terminal(f"{self.later} & ~({regex(f'{_BLANK}({openings})')} {ANYTHING})")
        """A terminal for prose that starts the answer, where a think tag would not be read as text."""
        self.not_blank = lark.terminal(f"{self.first} & ~{regex(_BLANK)}")

    @property
    def quoting(self) -> str | None:
        """Prose up to the last think tag that it quotes as a token, which no terminal can match."""
        return self.think and self._lark.rule(f"{self.not_blank} {self.think} ({self.later} {self.think})*")

    def reasoning(self, *, opened: bool) -> str:
        """The rest of the think block if the prompt has `opened` it, or else a whole one."""
        opening, closing = (self._tokens.get(tag) for tag in THINK_TAGS)
        breaks, rules = regex(r"\n{0,2}"), []
        text = [lacking(f"{self._markup}|{THINK_PATTERN}"), "" if closing else literal(THINK_CLOSE)]
        if not opened and opening:
            rules += [breaks, opening]
        elif not opened:
            text = [breaks, literal(THINK_OPEN), *text]
        return " ".join([*rules, self._lark.terminal(" ".join(text)), closing or ""])
