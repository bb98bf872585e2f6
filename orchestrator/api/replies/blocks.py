"""What the replies of Messages and Responses share: one choice, whose parts are sent one after another."""

from abc import abstractmethod

from orchestrator.api.completion.choice import (
    CompletionChoice,
    Delta,
    Part,
)
from orchestrator.api.completion.completion import Completion
from orchestrator.api.replies.base import Reply
from orchestrator.api.requests.base import SamplingBody


class BlocksReply(Reply):
    def __init__(self, completion: Completion, body: SamplingBody) -> None:
        super().__init__(completion, body)
        self.choice = completion.choices[0]
        self._open: Part | None = None

    @abstractmethod
    def open_part(self, part: Part) -> bytes: ...

    @abstractmethod
    def extend_part(self, part: Part, text: str) -> bytes: ...

    @abstractmethod
    def close_part(self, part: Part) -> bytes: ...

    def delta(self, choice: CompletionChoice, deltas: list[Delta]) -> bytes:
        events = []
        for part, text in deltas:
            if part is not self._open:
                events += [self.close_last(), self.open_part(part)]
                self._open = part
            if text:
                events.append(self.extend_part(part, text))
        return b"".join(events)

    def close_last(self) -> bytes:
        return self.close_part(self._open) if self._open else b""
