"""Counts what a scheduler does, for its worker's status."""

import time
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec

from transfer.pages.pool import PageCounts
from workers.api.work import Work
from workers.engines.sglang.messages import Load


class LoadMeter:
    def __init__(self, scheduler: Any) -> None:
        self.commands = self.preemptions = 0
        self._scheduler = scheduler
        self._running = self._prompt_tokens = self._accepted = self._rejected = 0
        self._work = Work()
        self._step: tuple[float, list[tuple[int, int]]] | None = None

    def begin_step(self, batch: Any, is_probe: Callable[[Any], bool]) -> None:
        """SGLang may overlap steps, so one lasts until the next begins or there is none."""
        self.end_step()
        extends = batch.forward_mode.is_extend()
        spans = [
            (batch.extend_lens[at], batch.prefix_lens[at] + batch.extend_lens[at])
            if extends
            else (1, native.seqlen)
            for at, native in enumerate(batch.reqs)
            if not is_probe(native)
        ]
        self._running = len(spans)
        self._prompt_tokens += sum(count for count, _ in spans) if extends else 0
        # A probe's part of a step's time cannot be told, so a step with one is left out whole.
        self._step = time.monotonic(), spans if len(spans) == len(batch.reqs) else []

    def end_step(self) -> None:
        if self._step and self._step[1]:
            self._work += Work.of_step(time.monotonic() - self._step[0], self._step[1])
        self._step, self._running = None, 0

    def count_drafts(self, steps: int, accepted: int) -> None:
        self._accepted += accepted
        self._rejected += max(0, steps * (get_spec().speculative_num_draft_tokens - 1) - accepted)

    def load(self) -> Load:
        stats, page = self._scheduler.pool_stats_observer.get_pool_stats(), self._scheduler.page_size
        pages = PageCounts(
            free=(stats.full_available_size + sum(each.available_size for each in stats.windows)) // page,
            cached=(stats.full_evictable_size + sum(each.evictable_size for each in stats.windows)) // page,
            live=(stats.full_num_used + sum(each.num_used for each in stats.windows)) // page,
        )
        counts = self._prompt_tokens, self.preemptions, self._accepted, self._rejected
        return Load(self.commands, self._step is not None, self._running, pages, *counts, self._work)
