"""How a family of models is prompted, constrained and read."""

from typing import Protocol

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.events import Event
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

    def prompt(self, conversation: Conversation) -> Prompt:
        """Raises `InvalidRequest`. May be called from several threads."""

    def grammar(self, conversation: Conversation, prompt: Prompt) -> str | None:
        """The llguidance grammar for the answer, if it needs one. Raises, and is called, like `prompt`."""

    def parser(self, conversation: Conversation, prompt: Prompt) -> OutputParser: ...
