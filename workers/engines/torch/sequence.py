"""What the scheduler knows of a request or a job."""

from dataclasses import dataclass, field

from transfer.pages.layout import PageTable
from transfer.pages.prefix import Prefix
from workers.engines.base.sequence import Sequence, State


@dataclass(eq=False)
class PagedSequence(Sequence):
    """Its partial pages are private while it grows, so it appends to them in place."""

    prefix: Prefix
    priority: int = 0
    tenant: str = ""
    finish_time: int = 0
    """Virtual: the fair queue gives it. Lower goes first, and is preempted last."""
    computed: int = 0
    tables: dict[str, PageTable] = field(default_factory=dict)
    resume_points: set[int] = field(default_factory=set)
    """Those at which other requests are likely to hit."""
    unchecked: dict[str, PageTable] = field(default_factory=dict)
    """What it has taken from the cache since its last step."""
    awaited: tuple[str, int] | None = None
    """Set while it waits for pages: the plane that was short, and `Paging`'s measure of when to try again."""
    spoiled: bool = False
    """Its pages are damaged or follow from damaged ones. Nothing more of them is used, and it starts anew."""
    read_length: int = 0
    """The tokens that it has given were computed from the pages up to this length."""
    reported: bool = False
    """Whether a job's lease has heard of its pages."""
    _keys: dict[int, bytes] = field(default_factory=dict, repr=False)

    @property
    def remaining(self) -> int:
        """The tokens that can be computed now. The last one waits for the grammar that its sampling needs."""
        return len(self.prefix) - self.computed - (self.state is State.COMPILING)

    @property
    def scores_prompt(self) -> bool:
        """Whether it must compute its prompt from the first token on, for the logits."""
        return self.request is not None and self.request.scores_prompt and not self.answered

    def key(self, length: int) -> bytes:
        """The cache key of a page that ends at `length`. Remembered, since a waiting one asks each step."""
        if (key := self._keys.get(length)) is None:
            key = self._keys[length] = self.prefix.hash(length)
        return key
