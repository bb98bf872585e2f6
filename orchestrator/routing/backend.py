"""What the HTTP side needs of the worker pools."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, Protocol

from orchestrator.routing.timeline import Timeline
from workers.api.request import Output, Request


class Overloaded(Exception):
    """The queue is full."""


class Unavailable(Exception):
    """No worker can take requests now."""


class OutputStream(Protocol):
    """One request's outputs, in order and each once, whichever workers they come from."""

    timeline: Timeline

    def __aiter__(self) -> AsyncIterator[Output]:
        """Ends after the output that has a `finish`."""

    @property
    def backlog(self) -> int:
        """How many outputs iteration would yield now, without waiting."""

    def close(self) -> None:
        """Cancel the request if it has not ended, and free its place. Always call it; twice is harmless."""


class Load(NamedTuple):
    """Of the decode workers together, at their last polls."""

    running: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    """The share of their pages that a new request could not have."""


class Backend(Protocol):
    @property
    def ready(self) -> bool:
        """Whether requests can be served."""

    @property
    def max_length(self) -> int:
        """The longest sequence that the workers take, prompt and answer together. Raises `Unavailable`."""

    @property
    def load(self) -> Load: ...

    def generate(self, requests: Sequence[Request]) -> list[OutputStream]:
        """Start all of the requests, or none: raises `Overloaded`, `Unavailable` or `InvalidRequest`."""

    async def status(self) -> dict[str, Any]:
        """The body of `GET /status`."""

    async def metrics(self) -> bytes:
        """The workers' metrics in Prometheus text format, to follow the router's own."""
