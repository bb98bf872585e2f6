"""What a `ReplySender` needs of an API's reply."""

import time
from abc import ABC, abstractmethod
from typing import Any

import orjson

from orchestrator.api.completion.choice import CompletionChoice, Delta, Part
from orchestrator.api.completion.completion import Completion
from orchestrator.api.errors import ApiError
from orchestrator.api.requests.base import SamplingBody


class Reply(ABC):
    """A stream is `start`, a `delta` for each token, then `end` or `error`. Any other reply is `whole`."""

    def __init__(self, completion: Completion, body: SamplingBody) -> None:
        self.completion = completion
        self.streams = body.stream
        self.created = int(time.time())
        self.echo_bytes = 0
        """The memory that it takes to repeat parts of the request."""

    @abstractmethod
    def start(self) -> bytes: ...

    def echo(self, choice: CompletionChoice) -> bytes:
        """What goes before the first delta of a choice that has an `echo`. It may take long."""
        return b""

    @abstractmethod
    def delta(self, choice: CompletionChoice, deltas: list[Delta]) -> bytes:
        """What the choice's latest token adds. This is the hot path."""

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def error(self, error: ApiError) -> bytes: ...

    def shows_broken(self, call: Part) -> bool:
        """Whether clients notice that the call is broken, and tell the model. If not, they need an error."""
        return True

    def pieces(self, events: bytes) -> list[bytes]:
        """What to send for the result of `start`, `end` or `error`."""
        return [events]

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...


def data_line(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def named_event(data: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), orjson.dumps(data))
