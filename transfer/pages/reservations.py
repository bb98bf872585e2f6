"""What an engine and the handoff tell each other about pages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from transfer.pages.layout import PageTables
from transfer.pages.prefix import Prefix


class Pins(Protocol):
    """A source's hold on the pages of one plane. `PagePool` is one."""

    @property
    def size(self) -> int: ...

    def pin(self, pages: Sequence[int]) -> list[int]:
        """Keep pages from reuse, and return their generations."""

    def unpin(self, pages: Sequence[int]) -> None: ...

    def generations(self, pages: Sequence[int]) -> list[int]: ...


@dataclass(frozen=True)
class Progress:
    """An engine has queued the writes for the first `length` tokens of a job."""

    length: int
    tables: PageTables
    """The pages that the job holds. Valid only during the call: the source pins what it wants at once."""
    cached_tokens: int
    """How many of the tokens came from the prefix cache."""


@dataclass(frozen=True)
class JobFailure:
    """Why an engine gave up a job."""

    detail: str


class Busy(JobFailure):
    """The engine is sound, but its pages are taken. Another source may have some."""


class NoRoom(Exception):
    """A reservation needs more pages than the engine has outside quarantine."""


@dataclass(frozen=True)
class PrefillJob:
    """Compute the state of all of `prefix` for a lease. Sample nothing, unless it has `sampling`.

    The engine reports after each chunk (and at least once, even if everything is cached). The report
    with `length == len(prefix)` holds `Layout.manifest(length)`, and ends the job: the engine lets go of
    the pages and never writes to them again.
    """

    id: str
    prefix: Prefix
    priority: int
    on_progress: Callable[[Progress], None]
    on_failure: Callable[[JobFailure], None]
    tenant: str = ""
    next_token: int | None = None
    """The token after `prefix`, if the layout has `lookahead`."""
    sampling: bytes = b""
    """That of the sink's `Reservation`."""

    @property
    def known_tokens(self) -> Sequence[int]:
        return self.prefix.tokens if self.next_token is None else [*self.prefix.tokens, self.next_token]


@dataclass(frozen=True)
class CachedPrefix:
    """A prefix that the worker at `address` has cached."""

    address: str
    tokens: Sequence[int]
    salt: bytes


@dataclass(frozen=True)
class CachedSequence:
    """A sequence that has put pages in the prefix cache. It holds none of them, so they may go any time."""

    id: str
    prefix: Prefix
    """Its tokens so far. Those of a job include its `next_token`."""
    lengths: Sequence[int]
    """Where later requests are likely to stop sharing its tokens."""
    find: Callable[[int], tuple[int, PageTables]]
    """The last resume point up to a length that is cached now, and its pages."""


@dataclass(frozen=True)
class Reservation:
    """Pages that a sink has set aside for the first `length` tokens of `prefix`.

    `hits` and `empty` have a table for every plane, and together they are `Layout.manifest(length)`. An
    engine that is short of pages may leave out those that only a later prefix hit would need. Where it
    will compute more than the last token, `empty` may also have the pages for that.
    """

    request_id: str
    prefix: Prefix
    length: int
    hits: PageTables
    """Held pages from the sink's own prefix cache."""
    empty: PageTables
    """Private pages, for the handoff to fill."""
    sampling: bytes = b""
    """How to draw the first token, for an engine whose source does that. Only the engines read it."""


@dataclass(frozen=True)
class Committed:
    """A reservation whose every page is filled, verified and confirmed. Only a sink or a tier makes one."""

    reservation: Reservation
    cached_tokens: int
    """How many of the tokens the source did not compute anew."""
    compute_seconds: float = 0.0
    """From the lease's opening until the source offered its last pages."""
