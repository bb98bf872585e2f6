"""How a family of models is prompted, constrained and read."""

from typing import Protocol

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.events import Event
from orchestrator.chat.grammar.spec import GrammarSpec
from orchestrator.text.prompt import Prompt


class OutputParser(Protocol):
    """Reads one answer. The result does not depend on how the text is split. Never raises."""

    def feed(self, text: str) -> list[Event]: ...

    def finish(self, *, truncated: bool) -> list[Event]:
        """The text has ended: by the model's own choice, or `truncated` by a limit."""


class ChatFormat(Protocol):
    name: str
    markers: tuple[str, ...]
    """The added tokens that its parser reads, which therefore keep their text in an answer."""
    reasons: bool
    """Whether its prompts have a place for reasoning."""

    def prompt(self, conversation: Conversation, tenant: str) -> Prompt:
        """Raises `InvalidRequest`. May be called from several threads."""

    def grammar_spec(self, conversation: Conversation, prompt: Prompt) -> GrammarSpec | None:
        """What to give the compiler, if the answer needs a grammar. Raises, and is called, like `prompt`."""

    def parser(self, conversation: Conversation, prompt: Prompt) -> OutputParser: ...
