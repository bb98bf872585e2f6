"""Gives each request its place in SGLang's queues. All ranks see the same events, and so agree on it."""

from copy import copy
from typing import Any

from sglang.srt.mem_cache.common import match_kv_cache

from transfer.pages.fair_queue import FairQueue
from transfer.rpc.tracing import PROBE_TENANT
from workers.api.request import Request

_FEE_TOKENS = 256


class Order:
    """SGLang admits by one number for all tenants, so it gets the virtual finish time."""

    def __init__(self) -> None:
        self._queue: FairQueue[Any] = FairQueue(_FEE_TOKENS)

    def place(self, native: Any, request: Request, cache: Any) -> None:
        if request.tenant == PROBE_TENANT:
            native.priority = -1
        elif request.generated:  # Its client is in mid-answer.
            native.priority = 0
        else:
            uncached = len(request.prompt) - _hit(native, cache)
            for each, time in self._queue.take(native, request.tenant, uncached, request.priority).items():
                each.priority = time

    def note_step(self, batch: Any) -> None:
        if batch.forward_mode.is_extend():
            for native, done, new in zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True):
                self._queue.serve(native, max(0, len(native.origin_input_ids) - done - new))

    def note_reserved(self, native: Any) -> None:
        self._queue.serve(native)

    def forget(self, native: Any) -> None:
        self._queue.forget(native)


def _hit(native: Any, cache: Any) -> int:
    if cache.disable:
        return 0
    # SGLang writes the match into the request, which holds none of those pages yet.
    match_kv_cache(trial := copy(native), cache)
    hit: int = min(trial.prefix_len, len(native.origin_input_ids) - 1)
    return hit
