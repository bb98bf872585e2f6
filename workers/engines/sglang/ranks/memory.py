"""One rank's registered buffers as a page store."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from transfer.pages.layout import Layout, Role
from transfer.pages.store import PageStore
from workers.engines.sglang.planes import (
    FIRST_TOKEN,
    KV_BUFFERS,
    Buffer,
    Geometry,
    first_token_plane,
    map_buffers,
    side_buffers,
)


class Memory:
    """The side buffers are in host memory and a store is on one device, so their rows are copied to it."""

    def __init__(self, scheduler: Any, args: Any) -> None:
        """`args` is SGLang's `KVArgs`."""
        self.device = torch.device(
            "cpu" if scheduler.device == "cpu" else f"cuda:{torch.cuda.current_device()}"
        )
        self._parts, side = map_buffers(args, _geometry(scheduler)), side_buffers(args)
        self._tails = {i for i, state_type in enumerate(args.state_types) if state_type.value == "dsa_tail"}
        self._rooms = scheduler.disagg_metadata_buffers.bootstrap_room
        self._side = [_rows(buffer, side[0].rows, self._rooms.device) for buffer in side]
        plane = first_token_plane(side)
        self._first_tokens = torch.zeros(
            side[0].rows, plane.page_bytes, dtype=torch.uint8, device=self.device
        )
        segments = {
            part.plane.name: [_rows(buffer, part.pages, self.device) for buffer in part.buffers]
            for part in self._parts
        }
        layout = Layout((*(part.plane for part in self._parts), plane), resumable=False)
        self.store = PageStore(layout, segments | {FIRST_TOKEN: [self._first_tokens]})

    def pages(self, kv: Any, states: Sequence[Any] | None, slot: int | None) -> dict[str, list[int]]:
        """SGLang's rows, by plane. Those of the state and the side buffers come together, at the end."""
        kv_pages = kv.tolist()
        pages = {part.plane.name: kv_pages for part in self._parts if part.component == KV_BUFFERS}
        if slot is not None:
            for part in self._parts:
                if part.component != KV_BUFFERS:
                    assert states
                    rows = _flatten(states[part.component])
                    # That one names the request's row, and then the live part of it.
                    pages[part.plane.name] = rows[:1] if part.component in self._tails else rows
            pages[FIRST_TOKEN] = [slot]
        return pages

    def pack_first_token(self, slot: int) -> None:
        self._first_tokens[slot] = torch.cat([buffer[slot] for buffer in self._side])
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def unpack_first_token(self, slot: int, room: int) -> None:
        row = self._first_tokens[slot].to(self._rooms.device)
        for buffer, part in zip(self._side, row.split([each.shape[1] for each in self._side]), strict=True):
            buffer[slot] = part
        # Each end numbers its own rooms. The lease is what ties this row to its request.
        self._rooms[slot, 0] = room


def _rows(buffer: Buffer, count: int, device: torch.device) -> torch.Tensor:
    """SGLang gives only addresses. Its pools live as long as the process."""
    storage = torch._C._construct_storage_from_data_pointer(buffer.address, device, buffer.size)
    empty = torch.empty(0, dtype=torch.uint8, device=device)
    return empty.set_(storage, 0, (count, buffer.row_bytes), (buffer.row_bytes, 1))


def _flatten(rows: Any) -> list[int]:
    if isinstance(rows, list):
        return [row for part in rows for row in _flatten(part)]
    if rows is None:
        return []
    return [rows] if isinstance(rows, int) else list(rows.reshape(-1).tolist())


def _geometry(scheduler: Any) -> Geometry:
    allocator = scheduler.token_to_kv_pool_allocator
    pool, storage = allocator.get_kvcache(), kv_storage_of(scheduler.req_to_token_pool, allocator)
    queue = scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue
    groups = {"dsa_tail": getattr(getattr(pool, "full_kv_pool", pool), "index_kpool", 0)}
    rings, blocks, drafts = {}, {}, set()
    roles: dict[int, Role] = {}
    if isinstance(pool, DeepSeekV4TokenToKVPool):
        for index_pool in filter(None, pool.index_pools.values()):
            roles |= {buffer.data_ptr(): Role.INDEX_K for buffer in index_pool.contiguous_page_row_buffers()}
        for state in filter(None, (*pool.compress_state_pools, *pool.indexer_compress_state_pools)):
            roles[state.kv_score_buffer.kv_score.data_ptr()] = Role.COMPRESSOR
            if state.request_scoped:
                groups["c128_state"] = state.ratio
        rings["swa_ring"] = getattr(pool, "unified_swa_window", 0)
    corrector = queue.corrector_context
    for kind, ring in {
        "draft_ring": queue.draft_kv_ring,
        "corrector_ring": corrector and corrector.ring,
    }.items():
        if ring and ring.paged:
            blocks[kind] = ring.rows_per_req
        elif ring:
            rings[kind] = ring.window_left + 1
    if draft := queue.draft_token_to_kv_pool:
        drafts.update(draft.get_contiguous_buf_infos()[0])
        if isinstance(draft, DeepSeekV4TokenToKVPool):
            drafts.update(draft.get_state_buf_infos()[0], draft.get_swa_valid_from_buf_infos()[0])
    return Geometry(
        max(storage.retained_window_lengths().values(), default=0), groups, rings, blocks, roles, drafts
    )
