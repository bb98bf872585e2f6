"""How the parts of a parser tell it that an answer has no safe reading."""

from orchestrator.chat.events import MalformedKind


class MalformedOutput(Exception):
    """Ends the reading of an answer. The parser reports it as a `Malformed` event."""

    def __init__(self, kind: MalformedKind) -> None:
        super().__init__(kind)
        self.kind = kind
