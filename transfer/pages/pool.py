"""Who owns each page of a plane. Bookkeeping only: the bytes are in `store`."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from dataclasses import dataclass


@dataclass(frozen=True)
class PageCounts:
    """Each page counts once, under the last of these that applies to it."""

    free: int = 0
    cached: int = 0
    live: int = 0
    pinned: int = 0
    quarantined: int = 0

    @property
    def total(self) -> int:
        """The size of the pool, unless it has lost a page or lists one twice."""
        return self.free + self.cached + self.live + self.pinned + self.quarantined

    def __add__(self, other: "PageCounts") -> "PageCounts":
        return PageCounts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def _ignore(*_: object) -> None:
    """Not a lambda, since the model checker pickles pools."""


class PagePool:
    """Reference counts, generations and a least-recently-used prefix cache for one plane.

    A page's generation changes whenever it gets a new owner, so an equal generation means equal bytes.
    """

    def __init__(
        self,
        size: int,
        on_unpin: Callable[[], None] = _ignore,
        on_evict: Callable[[bytes], None] = _ignore,
    ) -> None:
        self.size = size
        self._on_unpin = on_unpin
        self._on_evict = on_evict
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._holds = [0] * size
        self._generations = [0] * size
        self._live: set[int] = set()
        self._pins: dict[int, int] = {}
        self._quarantined: set[int] = set()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """How many pages `allocate` can give."""
        return len(self._free) + len(self._cached)

    @property
    def pinned(self) -> Set[int]:
        return self._pins.keys()

    def allocate(self, count: int) -> list[int]:
        """Take private pages, each held once, evicting cached ones as needed. Ask `available` first."""
        if count > self.available:
            raise MemoryError(f"{count} pages asked of a pool with {self.available} available")
        pages = [self._free.pop() if self._free else self._take_oldest() for _ in range(count)]
        for page in pages:
            self._holds[page] = 1
            self._generations[page] += 1
        self._live.update(pages)
        # In ascending order, neighbours in a sequence tend to be neighbours in memory.
        return sorted(pages)

    def _take_oldest(self) -> int:
        self.evict(next(iter(self._cached)))
        return self._free.pop()

    def evict(self, page: int) -> None:
        """Take a published page out of the prefix cache. Whoever holds it keeps it."""
        del self._page_of[key := self._key_of.pop(page)]
        self._on_evict(key)
        if not self._holds[page]:
            del self._cached[page]
            self._free.append(page)

    def key(self, page: int) -> bytes | None:
        """The prefix hash under which a page is published, if it is."""
        return self._key_of.get(page)

    def find(self, key: bytes) -> int | None:
        """The published page for a prefix hash. `hold` it before the next `allocate`."""
        return self._page_of.get(key)

    def is_held(self, page: int) -> bool:
        return self._holds[page] > 0

    def hold(self, pages: Iterable[int]) -> None:
        """Add an owner to pages that are held or cached."""
        holds = self._holds
        for page in pages:
            if not holds[page]:
                del self._cached[page]
                self._live.add(page)
            holds[page] += 1

    def release(self, pages: Iterable[int], *, evict_first: bool = False) -> None:
        """Drop an owner. Pages that become cached are evicted in this order, so give the last first.

        With `evict_first` they are as good as free: they go before any page that was cached earlier.
        """
        holds = self._holds
        for page in pages:
            if not holds[page]:
                raise ValueError(f"page {page} is released but not held")
            holds[page] -= 1
            if not holds[page]:
                self._live.discard(page)
                self._quarantined.discard(page)
                if page in self._key_of:
                    self._cached[page] = None
                    if evict_first:
                        self._cached.move_to_end(page, last=False)
                else:
                    self._free.append(page)

    def publish(self, page: int, key: bytes) -> int:
        """Enter a full page in the prefix cache, and return the page that the caller holds from now on.

        If the prefix is there already, the caller's hold moves to that page, so that it is stored once.
        """
        twin = self._page_of.setdefault(key, page)
        if twin == page:
            self._key_of[page] = key
        else:
            self.hold([twin])
            self.release([page])
        return twin

    def pin(self, pages: Sequence[int]) -> list[int]:
        """Hold pages for a lease, and return their generations."""
        self.hold(pages)
        self._live.difference_update(pages)
        pins = self._pins
        for page in pages:
            pins[page] = pins.get(page, 0) + 1
        return self.generations(pages)

    def unpin(self, pages: Sequence[int]) -> None:
        pins = self._pins
        for page in pages:
            if (count := pins.pop(page)) > 1:
                pins[page] = count - 1
            else:
                self._live.add(page)
        self.release(reversed(pages))
        self._on_unpin()

    def generations(self, pages: Sequence[int]) -> list[int]:
        return list(map(self._generations.__getitem__, pages))

    def quarantine(self, pages: Collection[int]) -> None:
        """Set apart held, private pages that a read may still write to. `release` ends the quarantine."""
        self._live.difference_update(pages)
        self._quarantined.update(pages)

    def counts(self) -> PageCounts:
        """Each is the length of its own list, so a page on no list, or on two, shows in the total."""
        return PageCounts(*map(len, (self._free, self._cached, self._live, self._pins, self._quarantined)))
