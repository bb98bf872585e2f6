"""Pins on SGLang's pages. SGLang can only hold all of a request's pages, so a pin keeps that request."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest

from transfer.pages.prefix import Prefix

Numbers = npt.NDArray[np.int64]
Keys = npt.NDArray[np.uint64]


class HeldPages:
    """One plane's `Pins`. A page's *holders* are the requests that SGLang keeps for us and that have it."""

    def __init__(self, size: int, on_unpin: Callable[[], None]) -> None:
        self.size = size
        self._on_unpin = on_unpin
        self._holders = np.zeros(size, dtype=np.int32)
        self._pins = np.zeros(size, dtype=np.int32)
        self._generations = np.zeros(size, dtype=np.int64)
        self._keys = np.zeros(size, dtype=np.uint64)

    @property
    def pinned(self) -> int:
        return int(np.count_nonzero(self._pins))

    def hold(self, pages: Numbers, keys: Keys | None = None, hits: int = 0) -> None:
        """The first `hits` came from SGLang's prefix cache. `keys` tell what the pages are meant to hold.

        A page that nobody held may have been written since, unless it is a hit with the key that it had.
        Then it keeps its generation, and so the digest of its first seal.
        """
        new = self._holders[pages] == 0
        if keys is not None:
            new[:hits] &= self._keys[pages[:hits]] != keys[:hits]
            self._keys[pages] = keys
        self._generations[pages[new]] += 1
        self._holders[pages] += 1

    def can_let_go(self, pages: Numbers) -> bool:
        """Whether each of one holder's pages that is pinned has another holder."""
        return not ((self._pins[pages] > 0) & (self._holders[pages] == 1)).any()

    def let_go(self, pages: Numbers) -> None:
        self._holders[pages] -= 1

    def lose(self, pages: Numbers) -> None:
        """SGLang has freed a holder's pages unasked, so no lease on them may be confirmed."""
        self._generations[pages[self._holders[pages] == 1]] += 1
        self.let_go(pages)

    def pin(self, pages: Sequence[int]) -> list[int]:
        self._pins[list(pages)] += 1
        return self.generations(pages)

    def unpin(self, pages: Sequence[int]) -> None:
        self._pins[list(pages)] -= 1
        self._on_unpin()

    def generations(self, pages: Sequence[int]) -> list[int]:
        generations: list[int] = self._generations[np.asarray(pages, dtype=np.int64)].tolist()
        return generations


def page_keys(prefix: Prefix, page_tokens: int, cache_key: str) -> Keys:
    """For each page, a name for the tokens up to its end. It finds no page, so xxh3 will do."""
    tokens = memoryview(prefix.tokens)
    pages = (tokens[start : start + page_tokens] for start in range(0, len(tokens), page_tokens))
    first = xxh3_64_intdigest(cache_key.encode())
    return np.fromiter(
        accumulate(pages, lambda key, page: xxh3_64_intdigest(page, key), initial=first), "u8"
    )[1:]
