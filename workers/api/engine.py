"""The interface between a worker and whichever engine runs in it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from transfer.pages.layout import Layout
from transfer.pages.pool import PageCounts
from transfer.pages.reservations import CachedSequence, Committed, Pins, PrefillJob, Reservation
from transfer.pages.seals import Seals
from workers.api.cache_events import CacheEvents
from workers.api.request import FEATURES, Output, Request
from workers.api.work import Work


@dataclass(frozen=True)
class EngineStats:
    running: int
    waiting: int
    pages: PageCounts
    prompt_tokens: int
    """Tokens computed since the start, other than those that were fed back straight from sampling."""
    generated_tokens: int
    preemptions: int
    step_seconds: float
    """For how long the step in progress has run; 0 between steps."""
    work: Work = field(default_factory=Work)
    """Since the start."""
    damaged_pages: int = 0
    """Pages that no longer matched the digest of their first seal."""
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    owed_tokens: int = 0
    """The prompt tokens that it has yet to compute."""


class Engine(ABC):
    """Runs a model over paged state.

    Every call, and every callback, is made on the worker's event loop, and none blocks it: the model runs
    on another thread. So pools and handoffs need no locks, and a handoff never waits for a step.
    """

    layout: Layout
    identity: Mapping[str, str]
    """All besides the layout that two engines must share to exchange pages: weights, config, dtypes."""
    max_length: int
    """The longest sequence, prompt and answer together, that both the model and the pools allow."""
    max_sequences: int
    """The most that decode at once. One that waits for its handoff does not count."""
    step_tokens: int
    pins: Mapping[str, Pins]
    """For each plane."""
    seals: Seals
    """The engine seals each page that fills, and checks each prefix hit before it lets a result out."""
    features: frozenset[str] = frozenset(FEATURES)
    needs_handoff = False
    """It computes no prompt. It reserves for all of a request's tokens, and the source draws the next."""
    least_computed = 1
    """How many of its last tokens a job computes, even if all are cached."""
    warm_up_batches: Sequence[Sequence[Request]] = ()
    """What the worker runs, a batch at a time, before it is ready. For kernels that compile on first use."""
    tier_problem: str | None = "this engine cannot resume a prompt from pages that were stored"
    """Why it cannot have cache tiers. With None, it calls `on_cached` and takes a `length` in `reserve`."""
    on_cached: Callable[[CachedSequence], None] | None = None
    """Hears of a request's first token, and of its or a job's end. Never of a probe or a scored prompt."""

    @property
    def answer_identity(self) -> Mapping[str, str]:
        """What two engines must share for one to go on with the other's answer: weights, dtypes, sampler."""
        return {**self.identity, **self.layout.fingerprint()}

    @abstractmethod
    async def run(self, emit: Callable[[list[Output]], None]) -> None:
        """Step until cancelled, asleep while idle. `emit` gets each step's outputs in one call."""

    @abstractmethod
    def add(self, request: Request, committed: Committed | None = None) -> None:
        """Generate. The engine takes over the committed pages; what they lack, it computes."""

    @abstractmethod
    def prefill(self, job: PrefillJob, committed: Committed | None = None) -> None:
        """Compute pages for another worker. No callback is made before this returns."""

    @abstractmethod
    def cancel(self, id: str) -> None:
        """End a request or a job, if it is still there, even in a callback. Nothing more is heard."""

    @abstractmethod
    def recheck(self, pages: Mapping[str, Sequence[int]]) -> None:
        """Before the next step, check these pages of each plane, and discard what damage has reached."""

    @abstractmethod
    def set_aside(self, id: str) -> None:
        """Check a request's pages, and end it with `Finish.MOVED`, or `Finish.DISCARD` if they are damaged.

        An engine that can do so keeps them for a job of all but the last token, until `cancel`.
        """

    @abstractmethod
    def uncached(self, request: Request) -> int:
        """How many tokens a handoff would spare: all but the request's last, less the prefix hit."""

    @abstractmethod
    def job_hit(self, job: PrefillJob) -> int:
        """How many of its tokens are in the prefix cache."""

    @abstractmethod
    async def reserve(self, owner: Request | PrefillJob, length: int | None = None) -> Reservation:
        """Wait in line for the pages of all but a request's last token, and take them all at once.

        With `length`, a resume point, they are those of a load from a tier, which may also be for a job.
        Cancelling the wait takes nothing. The reservation ends in `add`, `prefill`, `keep` or `release`.
        Raises `NoRoom` rather than wait for quarantined pages, which may never come back.
        """

    def keep(self, request: Request, committed: Committed) -> None:
        """Put committed pages in the prefix cache. Nobody listens to the request, which is for one token."""
        self.add(request, committed)

    @abstractmethod
    def quarantine(self, reservation: Reservation) -> None:
        """Note that the handoff failed, while reads may still write to the empty pages. `release` follows."""

    @abstractmethod
    def refuse_oversized(self) -> None:
        """Fail the requests and jobs that wait for quarantined pages. Until then, others pass them."""

    @abstractmethod
    def release(self, reservation: Reservation) -> None:
        """Give back a reservation that was not committed. Nothing in its empty pages may be cached."""

    def cache_events(self, cursor: int) -> CacheEvents | None:
        """With None, routers go by the prompts that they have sent here."""
        return None

    @abstractmethod
    def stats(self) -> EngineStats: ...
