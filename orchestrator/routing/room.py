"""Whether a worker has room for a request now. Until one has, the request waits in the router's queue.

A worker gets a little more than it can start, so that it never idles for a round trip. It gets no more,
since a worker that joins the pool could do nothing for requests that wait on another.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from orchestrator.routing.short_hashes import ShortHashes
from workers.api.status import WorkerStatus

MIN_PROMPTS = 2
PROMPT_STEPS = 4
"""For each decode worker, a worker is given that many prompts, or more until they fill that many steps."""
_LIKE_TOKENS = 64


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's place in the queue. Its workers hold it during an attempt, until the first output."""

    finish_time: int = 0
    """Virtual: the fair queue gives it. 0 for an answer that has begun."""
    rank: int = 0
    """As in `Request`."""
    tokens: int = 0
    """Those that no worker is known to have cached."""
    decode: str = ""
    computed_on: str = ""
    """The worker that is to compute them."""
    middle: int | None = None
    """The short hash in the middle of them, by which requests on the same cold prefix are known.
    None once no request can wait for them."""
    leader: "Ticket | None" = None
    """The request whose cold prefix it shares, and so waits for on its decode worker."""

    @property
    def place(self) -> tuple[bool, int, int]:
        """Lower goes first: answers that have begun, then by rank, then in the fair order."""
        return (True, self.rank, self.finish_time) if self.finish_time else (False, 0, 0)

    @property
    def awaited(self) -> int:
        """The tokens that must be computed before its first output."""
        leader = self.leader
        return self.tokens + (leader.tokens if leader and leader.middle is not None else 0)

    def yields_to(self, other: "Ticket", tokens: int) -> bool:
        """A much longer prompt is never in its way, since the engines let a short one pass."""
        return other.place <= self.place and not much_longer(other.awaited, tokens)


@dataclass(frozen=True, slots=True)
class Candidate:
    """A worker that takes requests."""

    status: WorkerStatus
    load: int
    """Sequences running or waiting there."""
    late: bool = False
    """It did not answer its last poll in time."""
    slow: bool = False
    tickets: tuple[Ticket, ...] = ()
    """Of this router's attempts there that have had no output."""
    places: int | None = None
    """Those that this router may have, less its answers that run there. None if the worker does not say."""
    foreign_prompts: tuple[int, int] = (0, 0)
    """How many other routers' prompts it had at its last poll, and their uncomputed tokens."""

    @property
    def rank(self) -> tuple[bool, bool, bool, int, str]:
        return self.late, self.slow, not self.has_free_place, self.load, self.status.id

    @property
    def has_free_place(self) -> bool:
        return self.places is None or self.places > len(self.tickets)

    def leader_for(self, hashes: ShortHashes) -> Ticket | None:
        """The request with the longest cold prefix that is on its way here, and that a prompt shares."""
        coming = {ticket.middle for ticket in self.tickets} - {None}
        if not (shared := coming and coming.intersection(map(itemgetter(1), hashes))):
            return None
        return max((each for each in self.tickets if each.middle in shared), key=attrgetter("tokens"))

    def can_decode(self, ticket: Ticket, tokens: int) -> bool:
        if self.places is None:
            return True
        ahead = sum(ticket.yields_to(other, tokens) for other in self.tickets)
        return ahead < self.places + max(1, self.status.max_sequences // 8)

    def can_compute(self, ticket: Ticket, tokens: int, decode: str) -> bool:
        """Each decode worker counts apart, since the prompts of a full one wait without being computed."""
        ahead = [
            other.tokens
            for other in self._prompts()
            if other.decode == decode and ticket.yields_to(other, tokens)
        ]
        window = PROMPT_STEPS * self.status.step_tokens
        return not window or len(ahead) < MIN_PROMPTS or sum(ahead) < window

    def delay(self, tokens: int) -> int:
        """The wait that one more prompt adds, in tokens. Of any two, the longer waits for the shorter."""
        count, owed = self.foreign_prompts
        return sum(min(tokens, other.tokens) for other in self._prompts()) + min(count * tokens, owed)

    def _prompts(self) -> Iterator[Ticket]:
        return (ticket for ticket in self.tickets if ticket.computed_on == self.status.id)


def much_longer(tokens: int, than: int) -> bool:
    return tokens > 2 * than + _LIKE_TOKENS


def places_for_router(status: WorkerStatus, routers: int, foreign: int) -> int | None:
    """An equal share, or all that the other routers leave. The share keeps one from starving the rest."""
    if status.role != "decode" or not status.max_sequences:
        return None
    return max(-(-status.max_sequences // routers), status.max_sequences - foreign)
