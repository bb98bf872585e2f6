"""Pins, generations and counts over vLLM's block pool, which all planes share."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from transfer.pages.pool import PageCounts

_SCAN_SHARE = 0.01
"""The part of the time that may go to counting blocks, which takes a pass over the pool."""


class Blocks:
    def __init__(self, pool: Any, on_free: Callable[[], None]) -> None:
        self._on_free = on_free
        self._pool = pool
        self._generations = [0] * len(pool.blocks)
        self._pins: Counter[int] = Counter()
        self.quarantined: set[int] = set()
        self._cached, self._counted, self._next_scan = 0, 0, 0.0

    @property
    def size(self) -> int:
        return len(self._generations)

    def hold(self, pages: Iterable[int]) -> None:
        self._pool.touch([self._pool.blocks[page] for page in pages])

    def release(self, pages: Sequence[int]) -> None:
        # In reverse, so that a prefix is evicted from its end.
        self._pool.free_blocks([self._pool.blocks[page] for page in reversed(pages)])

    def pin(self, pages: Sequence[int]) -> list[int]:
        self.hold(pages)
        self._pins.update(pages)
        return self.generations(pages)

    def unpin(self, pages: Sequence[int]) -> None:
        self.release(pages)
        self._on_free()
        for page in pages:
            self._pins[page] -= 1
            if not self._pins[page]:
                del self._pins[page]

    def generations(self, pages: Sequence[int]) -> list[int]:
        return [self._generations[page] for page in pages]

    def renew(self, pages: Iterable[int]) -> None:
        """vLLM has allocated these. Even for the same tokens, it may round their bytes differently."""
        for page in pages:
            self._generations[page] += 1

    def counts(self) -> PageCounts:
        """vLLM tells only how many blocks are unused, so held ones are counted by a scan, now and then.

        Between scans, a block that leaves one state is taken to be in another. So one that is lost, or is
        in two states, shows in the total from the next scan on.
        """
        unused, pinned, quarantined = self._pool.get_num_free_blocks(), len(self._pins), len(self.quarantined)
        if (began := time.monotonic()) >= self._next_scan:
            clock, blocks = time.thread_time(), self._pool.blocks
            self._cached = sum(not block.ref_cnt and block.block_hash is not None for block in blocks)
            held = {block.block_id for block in blocks if block.ref_cnt and not block.is_null}
            self._counted = unused + len(held.difference(self._pins, self.quarantined)) + pinned + quarantined
            self._next_scan = began + (time.thread_time() - clock) / _SCAN_SHARE
        cached, live = min(self._cached, unused), max(0, self._counted - unused - pinned - quarantined)
        return PageCounts(unused - cached, cached, live, pinned, quarantined)
