"""Keeps Baton's reservations and generations in step with what vLLM's scheduler allocates."""

from typing import Any

from vllm.v1.request import RequestStatus

from transfer.pages.layout import PageTables
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Reservation
from workers.engines.vllm.blocks import Blocks
from workers.engines.vllm.entries import Entry, Generation
from workers.engines.vllm.planes import CacheMap
from workers.engines.vllm.steps import end_load


class Ledger:
    """The connector calls `wanted` and `allocated` from within `schedule`."""

    def __init__(self, scheduler: Any, cache: CacheMap, blocks: Blocks) -> None:
        self.entries: dict[str, Entry] = {}
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._cache = cache
        self._blocks = blocks
        self._admitted: set[str] = set()

    def enter(self, entry: Entry) -> None:
        """Put an entry in line, or let it run if its handoff was committed."""
        self.entries[entry.name] = entry
        if isinstance(entry, Generation) and entry.held:
            # To vLLM it holds nothing, so it may wait behind a request that needs these very blocks.
            self._let_go(entry)
            entry.cached_tokens = None
        if isinstance(entry, Generation) and entry.loading:
            entry.loading = False
            end_load(self._scheduler, entry.name)
        elif entry.name not in self._scheduler.requests:
            self._scheduler.add_request(entry.native)

    def remove(self, entry: Entry) -> None:
        """Never while a read may still write to its blocks."""
        self.entries.pop(entry.name, None)
        self._scheduler.finish_requests(entry.name, RequestStatus.FINISHED_ABORTED)
        if isinstance(entry, Generation):
            self._let_go(entry)
            if entry.loading:
                entry.loading = False
                end_load(self._scheduler, entry.name)

    def schedule(self) -> Any:
        # vLLM preempts the least urgent request. Were that already in the step, the blocks that it was about
        # to fill would stay in the prefix cache, unwritten. So the least urgent comes last.
        self._scheduler.running.sort()
        self._admitted.clear()
        plan = self._scheduler.schedule()
        running = plan.scheduled_cached_reqs
        for name, groups in zip(running.req_ids, running.new_block_ids, strict=True):
            if groups and name not in self._admitted:
                self._blocks.renew(page for pages in groups for page in pages)
        return plan

    def tables(self, entry: Entry, length: int) -> PageTables:
        return self._cache.tables(self._manager.get_blocks(entry.name).blocks, length)

    def hit(self, native: Any) -> int:
        hit: int = self._manager.get_computed_blocks(native)[1]
        return hit

    def wanted(self, request: Any, cached: int) -> int | None:
        entry = self.entries[request.request_id]
        entry.hit = cached
        if not isinstance(entry, Generation) or entry.granted is None:
            return 0
        if entry.reservation is None and cached < request.num_tokens - 1:
            return int(request.num_tokens - 1 - cached)
        if entry.reservation is None:
            blocks = self._manager.get_computed_blocks(request)[0].blocks
            entry.held = tuple(block.block_id for group in blocks for block in group if not block.is_null)
            self._blocks.hold(entry.held)
            self._grant(entry, blocks)
        return None

    def allocated(self, request: Any, blocks: Any) -> None:
        entry = self.entries[request.request_id]
        self._admitted.add(entry.name)
        if entry.cached_tokens is None:
            entry.cached_tokens = entry.hit
        # After a load vLLM admits the request again, and its loaded blocks may by then be another's hit.
        known = request.num_computed_tokens
        for group, manager in zip(blocks, self._manager.coordinator.single_type_managers, strict=True):
            self._blocks.renew(
                block.block_id for block in group[(known or entry.hit) // manager.block_size :]
            )
        if isinstance(entry, Generation) and entry.granted:
            entry.loading = True
            self._grant(entry, blocks)

    def _grant(self, claim: Generation, blocks: Any) -> None:
        request = claim.request
        prefix = Prefix([*request.prompt, *request.generated], request.salt)
        length = len(prefix) - 1
        hits: dict[str, dict[int, int]] = {}
        empty: dict[str, dict[int, int]] = {}
        for plane, table in self._cache.tables(blocks, length).items():
            # vLLM hashes the blocks of a load only when it ends, so those with a hash are hits.
            group = blocks[self._cache.groups[plane]]
            hits[plane] = {
                index: page for index, page in table.items() if group[index].block_hash is not None
            }
            empty[plane] = {index: page for index, page in table.items() if index not in hits[plane]}
        claim.reservation = Reservation(request.id, prefix, length, hits, empty)
        assert claim.granted
        claim.granted.set()

    def _let_go(self, entry: Generation) -> None:
        self._blocks.let_go(entry.held)
        entry.held = ()
