"""Seals the blocks that enter vLLM's prefix cache, and checks hits beside the step that first reads them."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash

from transfer.pages.seals import Digests, Pages, Seals
from workers.engines.vllm.blocks import Blocks
from workers.engines.vllm.planes import CacheMap
from workers.engines.vllm.sequence import VllmSequence
from workers.engines.vllm.shard import RankShard

log = logging.getLogger(__name__)


@dataclass
class _Step:
    filled: dict[str, dict[int, int]] = field(default_factory=dict)
    """For each plane, the blocks that the step fills, with their generations."""
    readers: set[VllmSequence] = field(default_factory=set)
    """The sequences whose hits it reads first."""
    held: list[int] = field(default_factory=list)
    check: asyncio.Task[dict[str, list[int]]] | None = None


@dataclass
class _EndedSteps:
    """A rank whose fence covers only steps that have ended. A later one may be waiting for the seal."""

    shard: RankShard
    last: int = 0

    def fence(self) -> Awaitable[None]:
        return self.shard.fence_step(self.last)

    def digests(self, plane: str, pages: Sequence[int]) -> Awaitable[Digests]:
        return self.shard.digests(plane, pages)


class Integrity:
    """Each step passes through `begin`, `damaged` and `end`. Steps overlap, but keep their order."""

    def __init__(self, manager: Any, cache: CacheMap, blocks: Blocks, shards: Sequence[RankShard]) -> None:
        self._manager = manager
        self._cache = cache
        self._blocks = blocks
        self._ranks = [_EndedSteps(shard) for shard in shards]
        aliases = {plane.name: plane.aliases for plane in cache.layout.planes}
        self.seals = Seals(dict.fromkeys(aliases, blocks), self._ranks, aliases)
        self._steps: dict[int, _Step] = {}

    def begin(
        self, number: int, schedule: Any, sequences: dict[str, VllmSequence], admitted: set[str], late: int
    ) -> None:
        """Blocks that end up to `late` tokens before the step may hold accepted drafts, and be cached now."""
        step = self._steps[number] = _Step()
        hits: dict[str, list[int]] = {}
        for name, count in schedule.num_scheduled_tokens.items():
            sequence = sequences[name]
            end = sequence.native.num_computed_tokens
            # vLLM caches blocks up to a resume point, so some only in a later step than filled them.
            start = max(0, end - count - late)
            first, last = map(self._cache.layout.resume_point, (start, end))
            for plane, pages in self._full_pages(name, first if first < last else start, end).items():
                generations = zip(pages, self._blocks.generations(pages), strict=True)
                step.filled.setdefault(plane, {}).update(generations)
            checked = sequence.hit if name in admitted else 0
            # Once a job's sink has committed, no damage that is found here can stop its answer.
            if sequence.job and end >= len(sequence.job.prefix):
                checked = end - count
            if checked:
                step.readers.add(sequence)
                for plane, pages in self._full_pages(name, 0, checked).items():
                    hits.setdefault(plane, []).extend(pages)
        if hits:
            self._seal_missed(hits)
            # A reader may be cancelled, yet what its step writes is cached. So the check must get to its end.
            step.held = [page for pages in hits.values() for page in pages]
            self._blocks.hold(step.held)
            step.check = asyncio.create_task(self.seals.damaged(hits))

    async def damaged(self, number: int) -> Pages:
        """Nothing that the step has computed may be used before this, nor after it if there are any."""
        check = self._steps[number].check
        return await check if check else {}

    def end(self, number: int) -> None:
        """Once vLLM has had the step's output, by which it decides what to cache."""
        step = self._steps.pop(number)
        for rank in self._ranks:
            rank.last = number
        for plane, filled in step.filled.items():
            now = zip(filled, self._blocks.generations(list(filled)), strict=True)
            self.seals.add(plane, self._cached(page for page, current in now if current == filled[page]))
        self._blocks.release(step.held)

    async def recheck(self, pages: Pages) -> Pages:
        return await self.seals.damaged({plane: self._cached(some) for plane, some in pages.items()})

    def computed_pages(self, sequences: Iterable[VllmSequence]) -> Pages:
        pages: dict[str, list[int]] = {}
        for sequence in sequences:
            for plane, some in self._full_pages(
                sequence.name, 0, sequence.native.num_computed_tokens
            ).items():
                pages.setdefault(plane, []).extend(some)
        return pages

    def discard(
        self, damaged: Pages, sequences: Iterable[VllmSequence]
    ) -> tuple[list[VllmSequence], list[VllmSequence]]:
        """Empty the prefix cache, whose blocks do not name their parents.

        Returns who may have read the damage, and who cannot go on with its blocks.
        """
        pages, blocks = {page for some in damaged.values() for page in some}, self._manager.block_pool.blocks
        hashes = {get_block_hash(blocks[page].block_hash) for page in self._cached(pages)}
        self.seals.report(damaged)
        self._manager.evict_blocks(set(self._cached(range(self._blocks.size))))
        # A hit that has not passed its check may be on blocks that a step in flight computes from the damage.
        unchecked = {sequence for step in self._steps.values() for sequence in step.readers}
        for step in self._steps.values():
            if step.check:
                step.check.cancel()
            step.readers, step.check = set(), None
        readers, spoiled = [], []
        for sequence in sequences:
            held = {
                block.block_id for group in self._manager.get_blocks(sequence.name).blocks for block in group
            }
            # A block may have been read, and have slid out or been lost to a preemption since.
            if read := bool(held & pages) or not hashes.isdisjoint(sequence.native.block_hashes):
                readers.append(sequence)
            if sequence in unchecked or (held and (read or (sequence.hit and not sequence.is_running))):
                spoiled.append(sequence)
        return readers, spoiled

    def _seal_missed(self, hits: Pages) -> None:
        """A check passes over unsealed blocks. Only those that a step in flight fills should be so."""
        for plane, pages in hits.items():
            filling = {page for step in self._steps.values() for page in step.filled.get(plane, ())}
            if missed := self.seals.add(plane, self._cached(page for page in pages if page not in filling)):
                log.error(
                    "%d cached blocks of plane %s had no digest, so a hit went unchecked", missed, plane
                )

    def _cached(self, pages: Iterable[int]) -> list[int]:
        blocks = self._manager.block_pool.blocks
        return [page for page in pages if blocks[page].block_hash is not None]

    def _full_pages(self, name: str, start: int, end: int) -> dict[str, list[int]]:
        """A request's blocks whose last token lies between two of its lengths."""
        found, groups = {}, None
        for plane in self._cache.layout.planes:
            if (first := start // plane.page_tokens) < (last := end // plane.page_tokens):
                groups = groups or self._manager.get_blocks(name).blocks
                blocks = groups[self._cache.groups[plane.name]][first:last]
                found[plane.name] = [block.block_id for block in blocks if not block.is_null]
        return found
