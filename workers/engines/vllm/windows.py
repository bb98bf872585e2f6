"""Keeps in vLLM's prefix cache the sliding windows at which a conversation's next turn resumes.

A hit needs the window before its resume point. Left to itself, vLLM caches one only at the end of a prompt
that it has computed: none for a prompt that came by a handoff, and none in an answer.
"""

from collections.abc import Iterable
from typing import Any

from transfer.pages.layout import PageTables
from workers.engines.vllm.blocks import Blocks
from workers.engines.vllm.planes import CacheMap
from workers.engines.vllm.sequence import VllmSequence

_Place = tuple[int, int]
"""A cache group, and a block's index within a sequence."""


class Windows:
    """A handoff carries the window at the prompt's last resume point, though it may have slid out.

    vLLM has no place for such blocks in a request, so they are held here until the handoff ends.
    """

    def __init__(self, manager: Any, cache: CacheMap, blocks: Blocks) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self._cache, self._layout = cache, cache.layout
        self._blocks = blocks
        sliding = [plane for plane in self._layout.planes if plane.slides and self._layout.resumable]
        self._planes = {cache.groups[plane.name]: plane for plane in sliding}
        self._held: dict[VllmSequence, dict[_Place, int]] = {}

    def tables(self, sequence: VllmSequence, blocks: Any, length: int) -> PageTables:
        """The manifest's pages among a request's blocks and those that are held for it."""
        tables = self._cache.tables(blocks, length)
        for (group, index), page in self._held.get(sequence, {}).items():
            for plane, table in tables.items():
                if self._cache.groups[plane] == group:
                    table[index] = page
        return tables

    def count(self, sequence: VllmSequence) -> int:
        return len(self._held.get(sequence, ()))

    def follow_job(self, sequence: VllmSequence, length: int) -> None:
        """After each step is scheduled: hold the blocks that will have slid out at the job's `length`."""
        held = self._held.setdefault(sequence, {})
        groups = self._manager.get_blocks(sequence.name).blocks
        for group, index in self._slid_out(length) - held.keys():
            if index < len(groups[group]) and not groups[group][index].is_null:
                held[group, index] = page = groups[group][index].block_id
                self._blocks.hold([page])

    def reserve(self, sequence: VllmSequence, length: int) -> None:
        """Only a later hit needs the window, so it is left out without a prefix cache or spare blocks."""
        places = self._slid_out(length)
        if not self._manager.enable_caching or self._pool.get_num_free_blocks() < 2 * len(places):
            return
        held = self._held[sequence] = self._cached(sequence.native, places)
        self._blocks.hold(held.values())
        lacking = sorted(places - held.keys())
        pages = [block.block_id for block in self._pool.get_new_blocks(len(lacking))]
        self._blocks.renew(pages)
        held.update(zip(lacking, pages, strict=True))

    def commit(self, sequence: VllmSequence) -> None:
        """The handoff has filled what `reserve` took."""
        if not sequence.is_probe:
            self._cache_held(sequence)
        self._let_go(sequence)

    def advance(self, native: Any, length: int) -> None:
        """Before vLLM caches `length` tokens: an answer's latest window takes the place of its last."""
        point, last = self._layout.resume_point(length), native.shared_prefix_boundary
        if not self._planes or length < native.num_tokens - 1 or point <= max(last, native.num_prompt_tokens):
            return
        # vLLM caches the window there too. What it had set lies in the prompt, and has been passed.
        native.shared_prefix_boundary = point
        if last > native.num_prompt_tokens and self._manager.coordinator.retention_interval == 0:
            self._forget(native, self._window(last) - self._window(point) - self._prompt_windows(native))

    def remove(self, sequence: VllmSequence) -> None:
        """Its windows slid out long ago. From now on they age with its other blocks."""
        self._let_go(sequence)
        native = sequence.native
        places = self._prompt_windows(native) | self._window(native.shared_prefix_boundary)
        pages = list(self._cached(native, places).values())
        self._blocks.hold(pages)
        self._blocks.release(pages)

    def _cache_held(self, sequence: VllmSequence) -> None:
        for group, plane in self._planes.items():
            filled = {
                index: block
                for (its_group, index), page in self._held.get(sequence, {}).items()
                if its_group == group and (block := self._pool.blocks[page]).block_hash is None
            }
            if filled:
                first, end = min(filled), max(filled) + 1
                table = [self._pool.null_block] * end
                for index, block in filled.items():
                    table[index] = block
                self._pool.cache_full_blocks(sequence.native, table, first, end, plane.page_tokens, group)

    def _let_go(self, sequence: VllmSequence) -> None:
        self._blocks.release(list(self._held.pop(sequence, {}).values()))

    def _forget(self, native: Any, places: set[_Place]) -> None:
        """Each of V4's windows takes as many blocks as 5,600 tokens, so unwanted ones are reused first."""
        groups = self._manager.get_blocks(native.request_id).blocks
        unshared = [
            page
            for (group, index), page in self._cached(native, places).items()
            if self._pool.blocks[page].ref_cnt == (groups[group][index].block_id == page)
        ]
        self._blocks.hold(unshared)
        self._manager.evict_blocks(set(unshared))
        self._blocks.release(unshared)

    def _window(self, length: int) -> set[_Place]:
        """What a hit at the last resume point within `length` tokens needs."""
        return self._live(self._layout.resume_point(length))

    def _live(self, length: int) -> set[_Place]:
        return {(group, index) for group, plane in self._planes.items() for index in plane.span(length)}

    def _slid_out(self, length: int) -> set[_Place]:
        return self._window(length) - self._live(length)

    def _prompt_windows(self, native: Any) -> set[_Place]:
        """For the same prompt again, and for a longer one."""
        return self._window(native.num_prompt_tokens - 1) | self._window(native.num_prompt_tokens)

    def _cached(self, native: Any, places: Iterable[_Place]) -> dict[_Place, int]:
        found = {}
        for group, index in places:
            key = (index + 1) * self._planes[group].page_tokens // self._pool.hash_block_size - 1
            if key < len(native.block_hashes) and (
                blocks := self._pool.get_cached_block(native.block_hashes[key], [group])
            ):
                found[group, index] = blocks[0].block_id
        return found
