"""Pins on SGLang's pages. SGLang can only hold all of a request's pages, so a pin keeps that request."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

Numbers = npt.NDArray[np.int64]


class HeldPages:
    """One plane's `Pins`. A page's *holders* are the requests that SGLang keeps for us and that have it."""

    def __init__(self, size: int, on_unpin: Callable[[], None]) -> None:
        self.size = size
        self._on_unpin = on_unpin
        self._holders = np.zeros(size, dtype=np.int32)
        self._pins = np.zeros(size, dtype=np.int32)
        self._generations = np.zeros(size, dtype=np.int64)
        self._written = np.zeros(size, dtype=np.int64)

    @property
    def pinned(self) -> int:
        return int(np.count_nonzero(self._pins))

    def hold(self, pages: Numbers, written: Sequence[int] | None = None) -> None:
        """`written` has the step that last wrote each page, if that is known.

        A page keeps its generation, and so the digest of its first seal, until it is written again.
        Without `written`, that may have happened to any page that nobody held.
        """
        if written is None:
            new = self._holders[pages] == 0
        else:
            new = self._written[pages] != written
            self._written[pages] = written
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
