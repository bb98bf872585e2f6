"""Keeps Baton's reservations and pages' generations in step with what vLLM's scheduler allocates."""

import time
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import RequestStatus

from transfer.pages.fair_queue import FairQueue
from transfer.pages.layout import PageTables
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Reservation
from workers.engines.base.sequence import State
from workers.engines.vllm.blocks import Blocks
from workers.engines.vllm.planes import DFLASH_MANAGER, CacheMap
from workers.engines.vllm.sequence import VllmSequence
from workers.engines.vllm.steps import end_load
from workers.engines.vllm.windows import Windows

_FEE_TOKENS = 256


class SchedulerAdapter:
    """The connector calls `wanted` and `allocated` from within `schedule`."""

    def __init__(self, scheduler: Any, cache: CacheMap, blocks: Blocks) -> None:
        self.sequences: dict[str, VllmSequence] = {}
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._cache = cache
        self._blocks = blocks
        self._windows = Windows(self._manager, cache, blocks)
        self.admitted: set[str] = set()
        """The requests that the latest `schedule` took from the queue."""
        self._fair_queue: FairQueue[VllmSequence] = FairQueue(_FEE_TOKENS)
        self._quarantined: dict[VllmSequence, int] = {}
        """The blocks that each keeps from all others."""
        # vLLM has no hook between a step and the caching of its blocks.
        coordinator = self._manager.coordinator
        self._cache_blocks, coordinator.cache_blocks = coordinator.cache_blocks, self._cache_unless_probe

    def enqueue(self, sequence: VllmSequence) -> None:
        """Let a sequence wait for blocks, or run if its handoff was committed."""
        self.sequences[sequence.name] = sequence
        if sequence.held:
            # To vLLM it holds nothing, so it may wait behind a request that needs these very blocks.
            sequence.cached_tokens = None
        if sequence.reservation:
            self._windows.commit(sequence)
            self._end_reservation(sequence)
        else:
            self._rank(sequence)
            self._scheduler.add_request(sequence.native)

    def quarantine(self, sequence: VllmSequence) -> None:
        # To vLLM it is a load in progress, for whose last token a block of each group is kept free.
        groups = self._manager.get_blocks(sequence.name).blocks
        in_vllm = sum(1 + sum(not block.is_null for block in group) for group in groups)
        self._quarantined[sequence] = in_vllm + self._windows.count(sequence)

    def fits(self, sequence: VllmSequence) -> bool:
        """Whether it runs, or could have all its blocks while the quarantine lasts. A new one is a load."""
        # vLLM admits a load only if blocks for a first step with drafts stay free beside it.
        spare = self._scheduler._spec_decode_step_blocks if sequence.state is State.NEW else 0
        if not (self._quarantined or spare) or sequence.native.status is RequestStatus.RUNNING:
            return True
        length, nothing = sequence.native.num_tokens, self._manager.empty_kv_cache_blocks.blocks
        needed: int = self._manager.coordinator.get_num_blocks_to_allocate(
            "", length, nothing, 0, 0, 0, length, apply_admission_cap=True
        )
        # One block of the pool is vLLM's null block.
        return needed + spare < self._blocks.size - sum(self._quarantined.values())

    def remove(self, sequence: VllmSequence) -> None:
        """Never while a read may still write to its blocks."""
        self.sequences.pop(sequence.name, None)
        self._quarantined.pop(sequence, None)
        self._fair_queue.forget(sequence)
        self._windows.remove(sequence)
        self._scheduler.finish_requests(sequence.name, RequestStatus.FINISHED_ABORTED)
        if sequence.reservation:
            self._end_reservation(sequence)

    def schedule(self) -> Any:
        # vLLM preempts the least urgent request. Were that already in the step, the blocks that it was about
        # to fill would stay in the prefix cache, unwritten. So the least urgent comes last.
        self._scheduler.running.sort()
        self.admitted.clear()
        schedule = self._scheduler.schedule()
        for name in schedule.num_scheduled_tokens:
            native = (sequence := self.sequences[name]).native
            self._fair_queue.serve(sequence, max(0, native.num_tokens - native.num_computed_tokens))
            if sequence.job:
                self._windows.follow_job(sequence, len(sequence.job.prefix))
        running = schedule.scheduled_cached_reqs
        for name, groups in zip(running.req_ids, running.new_block_ids, strict=True):
            if groups and name not in self.admitted:
                self._blocks.renew(page for pages in groups for page in pages)
        return schedule

    def tables(self, sequence: VllmSequence, length: int) -> PageTables:
        return self._windows.tables(sequence, self._manager.get_blocks(sequence.name).blocks, length)

    def hit(self, native: Any) -> int:
        hit: int = self._manager.get_computed_blocks(native)[1]
        return hit

    def cached_pages(self, native: Any, limit: int) -> tuple[int, PageTables]:
        blocks, hit = self._manager.coordinator.find_longest_cache_hit(native.block_hashes, limit)[:2]
        point = self._cache.layout.resume_point(hit)
        return point, self._cache.tables(blocks, point)

    def wanted(self, request: Any, cached: int) -> int | None:
        sequence = self.sequences[request.request_id]
        sequence.hit = cached
        if not self.fits(sequence):
            return None  # vLLM passes it over.
        if sequence.state is not State.RESERVING:
            return None if sequence.reservation else 0
        if cached < (length := _reserved_length(sequence)):
            return length - cached
        blocks = self._manager.get_computed_blocks(request)[0].blocks
        sequence.held = tuple(block.block_id for group in blocks for block in group if not block.is_null)
        self._blocks.hold(sequence.held)
        self._grant(sequence, blocks)
        return None

    def allocated(self, request: Any, blocks: Any) -> None:
        sequence = self.sequences[request.request_id]
        self.admitted.add(sequence.name)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted_at = sequence.hit, time.monotonic()
        # After a load vLLM admits the request again, and its loaded blocks may by then be another's hit.
        known = request.num_computed_tokens
        for group, manager in zip(blocks, self._manager.coordinator.single_type_managers, strict=True):
            self._blocks.renew(
                block.block_id for block in group[(known or sequence.hit) // manager.block_size :]
            )
        if sequence.state is State.RESERVING:
            self._grant(sequence, blocks)

    def _rank(self, sequence: VllmSequence) -> None:
        """vLLM admits and preempts by one number for all tenants, so it gets the virtual finish time."""
        owner, native = sequence.request or sequence.job, sequence.native
        assert owner
        if sequence.request and sequence.request.generated:  # Its client is in mid-answer.
            native.priority = 0
            return
        uncached = native.num_tokens - max(self.hit(native), sequence.load_length)
        finish_times = self._fair_queue.take(sequence, owner.tenant, uncached, owner.priority)
        for each, finish_time in finish_times.items():
            # vLLM's runner has no place beyond `max_num_seqs`, so a probe takes the next that comes free.
            each.native.priority = -1 if each.is_probe else finish_time
        if len(finish_times) > 1:
            # Its queues are heaps, whose names differ between releases.
            for queue in vars(self._scheduler).values():
                if isinstance(queue, RequestQueue):
                    queue.remove_requests(waiting := list(queue))
                    for request in waiting:
                        queue.add_request(request)

    def _cache_unless_probe(self, request: Any, length: int) -> None:
        if not ((sequence := self.sequences.get(request.request_id)) and sequence.is_probe):
            self._windows.advance(request, length)
            self._cache_blocks(request, length)

    def _grant(self, sequence: VllmSequence, blocks: Any) -> None:
        if request := sequence.request:
            prefix = Prefix([*request.prompt, *request.generated], request.salt)
        else:
            assert sequence.job
            prefix = sequence.job.prefix
        length = _reserved_length(sequence)
        hits: dict[str, dict[int, int]] = {}
        empty: dict[str, dict[int, int]] = {}
        self._windows.reserve(sequence, length)
        pool = self._manager.block_pool.blocks
        for plane, table in self._windows.tables(sequence, blocks, length).items():
            # vLLM hashes the blocks of a load only when it ends, so those with a hash are hits.
            hits[plane] = {index: page for index, page in table.items() if pool[page].block_hash is not None}
            empty[plane] = {index: page for index, page in table.items() if index not in hits[plane]}
            # A DFlash drafter's hit has a null block where this request's drafts will not look.
            manager = self._manager.coordinator.single_type_managers[self._cache.groups[plane]]
            if type(manager).__name__ == DFLASH_MANAGER:
                unread = set(self._cache.layout.manifest(length)[plane]) - table.keys()
                hits[plane] |= dict.fromkeys(unread, self._manager.block_pool.null_block.block_id)
        self._fair_queue.serve(sequence, sequence.load_length and len(prefix) - length)
        sequence.grant(Reservation(sequence.id, prefix, length, hits, empty))

    def _end_reservation(self, sequence: VllmSequence) -> None:
        held, sequence.held, sequence.reservation = sequence.held, None, None
        if held is None:
            end_load(self._scheduler, sequence.name)
        else:
            self._blocks.release(held)


def _reserved_length(sequence: VllmSequence) -> int:
    return sequence.load_length or int(sequence.native.num_tokens) - 1
