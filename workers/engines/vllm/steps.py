"""vLLM's engine loop, split in two: its scheduler stays on the event loop, and its executor on a thread."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from workers.engines.base.grammar import Matcher
from workers.engines.base.loop import StepLoop
from workers.engines.vllm.masks import step_masks

T = TypeVar("T")


@dataclass
class QueuedStep:
    number: int
    schedule: Any
    """vLLM's `SchedulerOutput`."""
    spans: list[tuple[int, int]] = field(default_factory=list)
    """For each sequence, the tokens that the step computes, and its length with them."""
    has_probe: bool = False
    ends: dict[str, int] = field(default_factory=dict)
    """For each job in the step, how many of its tokens are computed after it."""
    matchers: dict[str, Matcher] = field(default_factory=dict)
    """Those of the requests that sample in this step."""
    drafts: dict[str, int] = field(default_factory=dict)
    """How many drafted tokens it verifies for each user's request."""
    results: tuple[Future[Any], ...] = ()


class Executor:
    """Every call into vLLM's executor is made on one thread, in order."""

    def __init__(self, core: Any, thread: ThreadPoolExecutor, step_loop: StepLoop, vocab_size: int) -> None:
        self._core = core
        self._executor = core.model_executor
        self._thread = thread
        self._vocab_size = vocab_size
        self._most_drafts = core.vllm_config.num_speculative_tokens
        self._step_loop = step_loop

    async def forward(self, step: QueuedStep) -> None:
        # Without this, the drafts that follow the step would stay on the device.
        step.schedule.has_structured_output_requests = bool(step.matchers)
        step.results = (
            await self._call(lambda: self._executor.execute_model(step.schedule, non_block=True)),
        )

    async def sample(self, step: QueuedStep, drafts: Mapping[str, Sequence[int]]) -> dict[str, str]:
        """Returns why, for the requests whose grammar cannot go on. Masks are made while the device works."""
        failures: dict[str, str] = {}

        def queue() -> Any:
            masks, found = step_masks(step.matchers, drafts, self._most_drafts, self._vocab_size)
            failures.update(found)
            return self._executor.sample_tokens(masks, non_block=True)

        step.results += (await self._call(queue),)
        return failures

    async def result(self, step: QueuedStep) -> Any:
        return await self._call(lambda: [result.result() for result in step.results][-1])

    async def latest_drafts(self) -> Any:
        """vLLM's `DraftTokenIds` from the last step that has sampled, or None."""
        return await self._call(self._executor.take_draft_token_ids)

    def shut_down(self) -> None:
        self._thread.submit(self._core.shutdown)
        self._thread.shutdown(wait=False)

    async def _call(self, work: Callable[[], T]) -> T:
        return await self._step_loop.wait_for_model(asyncio.wrap_future(self._thread.submit(work)))


def end_load(scheduler: Any, name: str) -> None:
    """Tell the scheduler now, not with the next step's output, that no more bytes land in a request's blocks.

    It caches them if the request is still there, and frees them uncached if that was aborted.
    """
    report = ModelRunnerOutput.with_kv_conn_output_only(KVConnectorOutput(finished_recving={name}))
    scheduler.update_from_output(SchedulerOutput.make_empty(), report)
