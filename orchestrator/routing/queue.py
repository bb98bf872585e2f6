"""The router's one queue: answers that have begun first, then the rest by rank, in a fair order."""

from collections.abc import Iterator

from orchestrator.routing.policy import Route
from orchestrator.routing.request import RoutedRequest
from transfer.pages.fair_queue import FairQueue

_FEE_TOKENS = 256
_MOST_PASSED = 64
"""Bounds the cost of a round. The wait behind so many outweighs a hit of 131,072 tokens."""


class Queue:
    """Holds a request's place from its arrival until its first output, through failed attempts too."""

    def __init__(self) -> None:
        self._fair_queue: FairQueue[RoutedRequest] = FairQueue(_FEE_TOKENS)

    def join(self, routed: RoutedRequest, tokens: int) -> None:
        """`tokens` are the uncached ones."""
        request, routed.ticket.tokens = routed.request, tokens
        for each, time in self._fair_queue.take(routed, request.tenant, tokens, request.priority).items():
            each.ticket.finish_time = time

    def leave(self, routed: RoutedRequest, *, served: bool) -> None:
        """If it is queued again, it goes first."""
        if served:
            self._fair_queue.serve(routed)
        self._fair_queue.forget(routed)
        routed.ticket.finish_time = 0


class Round:
    """One look at the queue, in which a request that has no room may be passed by those that have."""

    def __init__(self) -> None:
        self.waiting: dict[str, int] = {}
        """How many of those that were passed wait for each worker."""
        self.kept_free: set[str] = set()
        """The workers whose next place is for a stream that is to move."""
        self.bottleneck: str | None = None
        """The role of the worker that the first of them waits for."""
        self._passed = 0
        self._fewest_tokens: int | None = None

    def order(self, queued: list[RoutedRequest]) -> Iterator[RoutedRequest]:
        """Those that may have room. Much shorter prompts need less, so they are tried wherever they stand."""
        for routed in sorted(queued, key=lambda each: each.ticket.place):
            fewest = self._fewest_tokens
            if fewest is None or self._passed < _MOST_PASSED or 2 * routed.ticket.tokens < fewest:
                yield routed

    def note_wait(self, routed: RoutedRequest, route: Route) -> None:
        assert route.waits_for
        self.waiting[route.waits_for] = self.waiting.get(route.waits_for, 0) + 1
        self.bottleneck = self.bottleneck or ("decode" if route.waits_for == route.decode else "prefill")
        self._passed += 1 if route.room_elsewhere else _MOST_PASSED
        if self._fewest_tokens is None or routed.ticket.tokens < self._fewest_tokens:
            self._fewest_tokens = routed.ticket.tokens
