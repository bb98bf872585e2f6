"""vLLM's engine loop, split in two: its scheduler stays on the event loop, and its executor on a thread."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from workers.engines.base.grammar import GrammarError, Matcher
from workers.engines.base.loop import StepLoop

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
    results: tuple[Future[Any], ...] = ()


class Executor:
    """Every call into vLLM's executor is made on one thread, in order."""

    def __init__(self, core: Any, thread: ThreadPoolExecutor, step_loop: StepLoop, vocab_size: int) -> None:
        self._core = core
        self._executor = core.model_executor
        self._thread = thread
        self._mask_words = -(-vocab_size // 32)
        self._step_loop = step_loop

    async def forward(self, step: QueuedStep) -> None:
        step.results = (
            await self._call(lambda: self._executor.execute_model(step.schedule, non_block=True)),
        )

    async def sample(self, step: QueuedStep) -> dict[str, str]:
        """Returns why, for the requests whose grammar cannot go on. Masks are made while the device works."""
        failures: dict[str, str] = {}

        def queue() -> Any:
            return self._executor.sample_tokens(self._masks(step.matchers, failures), non_block=True)

        step.results += (await self._call(queue),)
        return failures

    async def result(self, step: QueuedStep) -> Any:
        return await self._call(lambda: [result.result() for result in step.results][-1])

    def shut_down(self) -> None:
        self._thread.submit(self._core.shutdown)
        self._thread.shutdown(wait=False)

    async def _call(self, work: Callable[[], T]) -> T:
        return await self._step_loop.wait_for_model(asyncio.wrap_future(self._thread.submit(work)))

    def _masks(self, matchers: Mapping[str, Matcher], failures: dict[str, str]) -> Any:
        if not matchers:
            return None
        masks = np.full((len(matchers), self._mask_words), -1, dtype=np.int32)
        for row, (name, matcher) in zip(masks, matchers.items(), strict=True):
            try:
                row[:] = matcher.bitmask()[: len(row)]
            except GrammarError as error:
                failures[name] = str(error)
        return GrammarOutput(list(matchers), masks)


def end_load(scheduler: Any, name: str) -> None:
    """Tell the scheduler now, not with the next step's output, that no more bytes land in a request's blocks.

    It caches them if the request is still there, and frees them uncached if that was aborted.
    """
    report = ModelRunnerOutput.with_kv_conn_output_only(KVConnectorOutput(finished_recving={name}))
    scheduler.update_from_output(SchedulerOutput.make_empty(), report)
