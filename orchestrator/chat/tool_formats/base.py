"""What a tool format must give: its markers, a streaming parser, and its frame for a grammar."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.format import OutputParser
from orchestrator.chat.grammar.lark import Banned, LarkWriter


class GrammarFrame(Protocol):
    """Writes the rules for a format's calls. `answer_grammar.py` puts them into a whole answer."""

    def call(self, tool: Tool, *, enforced: bool) -> str:
        """One call, with any arguments or, if `enforced`, only those that fit the tool's schema.

        Raises `Unenforceable` only for a strict tool, and `InvalidRequest` for a name that no call can hold.
        """

    def block(self, call: str, *, prose: str | None, parallel: bool) -> str:
        """An answer that calls: the terminal `prose` if there is one, then `call`, repeated if `parallel`."""


class ToolFormat(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def markers(self) -> tuple[str, ...]:
        """The added tokens that its parser reads, which therefore keep their text in an answer."""

    @property
    def banned(self) -> Banned:
        """What its parser takes for markup, which a grammar therefore keeps out of prose."""

    @property
    def bare_call(self) -> str | None:
        """Where a call needs no markup at the start of an answer, a pattern for how one begins."""

    def parser(self, tools: Sequence[Tool], choice: ToolChoice, *, in_reasoning: bool) -> OutputParser: ...

    def frame(self, lark: LarkWriter, tokens: Mapping[str, str]) -> GrammarFrame:
        """`tokens` has a rule for each tag among its markers that is one token, which no text matches."""
