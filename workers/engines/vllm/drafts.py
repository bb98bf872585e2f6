"""Speculative decoding, step by step: who gets drafts, which tokens they are, and how many were accepted.

A step *writes* pages for its drafts too. vLLM takes the rejected ones off a request's length when it gets
the step's output, and hashes and caches only tokens that it has sampled.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from workers.engines.vllm.sequence import VllmSequence
from workers.engines.vllm.steps import Executor, QueuedStep


class Drafts:
    """Does nothing where there is no drafter."""

    def __init__(self, config: Any, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._most: int = config.num_speculative_tokens
        self._ahead = bool(config.scheduler_config.async_scheduling)
        """Whether a step is scheduled before its drafts are known, with placeholders for them."""
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self.dropped_tokens: int = max(
            (each.block_size for each in managers if getattr(each, "use_eagle", False)), default=0
        )
        """vLLM 0.32 cuts a block off each prefix hit, since the token after it may have been another."""
        self.late_tokens = self._most and self._most * config.max_concurrent_batches + 1
        """vLLM may cache a block only in a step that starts so many tokens after the block's end."""
        self._step_tokens: int = config.scheduler_config.max_num_batched_tokens
        self._step_requests: int = config.scheduler_config.max_num_seqs
        self._own_tokens = 1 + (self._most and config.speculative_config.max_num_new_slots_for_drafting)
        """What a decoding request takes of a step without drafts."""
        self.accepted = self.rejected = 0

    def limit(self) -> None:
        """Before a step is scheduled. Drafts never take the place of another request's token."""
        if not self._most or not (running := self._scheduler.running):
            return
        # Those that wait count too, or the running ones' drafts would keep them out.
        requests = min(len(self._scheduler.requests), self._step_requests)
        room = max(0, self._step_tokens // requests - self._own_tokens)
        for native in running:
            # A new list, since requests share their placeholders.
            native.spec_token_ids = native.spec_token_ids[: room if _may_draft(native) else 0]

    @staticmethod
    def proposed(
        schedule: Any, sequences: Mapping[str, VllmSequence], admitted: Collection[str]
    ) -> dict[str, int]:
        """How many drafts each user's request has in a step. Those of its first step are only padding."""
        return {
            name: len(drafts)
            for name, drafts in schedule.scheduled_spec_decode_tokens.items()
            if name not in admitted and not sequences[name].is_probe
        }

    async def to_mask(self, step: QueuedStep, executor: Executor) -> Mapping[str, Sequence[int]]:
        """The drafts of a step that is about to sample. One that is not known is -1, and is rejected."""
        scheduled: Mapping[str, Sequence[int]] = step.schedule.scheduled_spec_decode_tokens
        if not (self._ahead and step.matchers.keys() & scheduled):
            return scheduled
        latest = await executor.latest_drafts()
        known = dict(zip(latest.req_ids, latest.draft_token_ids, strict=True)) if latest else {}
        # After a preemption, the runner may still have the drafts from before it.
        known = {name: known[name] for name in step.drafts.keys() & known}
        return {name: [*known.get(name, ()), *each][: len(each)] for name, each in scheduled.items()}

    async def schedule_next(self, executor: Executor) -> None:
        """Once the scheduler has had the output of a step that computed something."""
        if self._most and not self._ahead and (latest := await executor.latest_drafts()):
            self._scheduler.update_draft_token_ids(latest)

    def count(self, proposed: Mapping[str, int], result: Any) -> None:
        """Before the scheduler gets `result`, in which it cuts an answer off at its length."""
        if proposed:
            for name, tokens in zip(result.req_ids, result.sampled_token_ids, strict=True):
                # A step that was scheduled ahead may have outlived its request.
                if name in proposed and name in self._scheduler.requests and tokens:
                    self.accepted += len(tokens) - 1
                    self.rejected += proposed[name] + 1 - len(tokens)


def _may_draft(native: Any) -> bool:
    """Not if it needs `v1_sampler`, which vLLM does not run on drafts, or draws with a seed.

    A draw that verifies a draft differs from a plain one. So with a seed, the tokens would depend on where
    steps end, which load and faults change.
    """
    params = native.sampling_params
    return not (params.extra_args or (params.temperature and params.seed is not None))
