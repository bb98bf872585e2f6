"""What the scheduler knows of a request or a job."""

from collections.abc import Callable
from dataclasses import dataclass, field

from transfer.pages.layout import PageTable
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Reservation


@dataclass(eq=False)
class Entry:
    """A place in the line for pages."""

    id: str
    prefix: Prefix
    priority: int = 0
    tenant: str = ""
    turn: int = 0
    _keys: dict[int, bytes] = field(default_factory=dict, repr=False)

    @property
    def rank(self) -> tuple[int, int]:
        """Lower goes first."""
        return self.priority, self.turn

    def key(self, length: int) -> bytes:
        """The cache key of a page that ends at `length`. Remembered, since a waiting entry asks each step."""
        if (key := self._keys.get(length)) is None:
            key = self._keys[length] = self.prefix.hash(length)
        return key


@dataclass(eq=False, kw_only=True)
class Claim(Entry):
    """A wait for a reservation."""

    on_grant: Callable[[], None]
    reservation: Reservation | None = None


@dataclass(eq=False, kw_only=True)
class Sequence(Entry):
    """Tokens to compute. Its partial pages are private while it grows, so it appends to them in place."""

    is_job: bool = False
    """A job samples nothing. Its lease pins its pages, so preempting it would free none."""
    paused: bool = False
    """The last token must wait, for the grammar that its sampling needs."""
    computed: int = 0
    tables: dict[str, PageTable] = field(default_factory=dict)
    cached_tokens: int | None = None
    """Set when first admitted."""
    landmarks: set[int] = field(default_factory=set)
    """Resume points at which other requests are likely to hit."""

    @property
    def remaining(self) -> int:
        return len(self.prefix) - self.computed - self.paused
