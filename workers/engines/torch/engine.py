"""The built-in engine: a scheduler on the event loop, and a model on a thread of its own."""

import asyncio
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from transfer.pages.digester import LocalDigester
from workers.api.config import EngineConfig
from workers.api.request import Output, Request
from workers.checkpoint.files import locate
from workers.engines.base.grammar import Matcher
from workers.engines.base.matchers import Matchers
from workers.engines.torch.runner import ChunkInput, Runner
from workers.engines.torch.sequence import PagedSequence
from workers.engines.torch.servable import check_servable
from workers.engines.torch.stepping import SteppingEngine


class TorchEngine(SteppingEngine):
    def __init__(self, config: EngineConfig) -> None:
        """Load the model and warm it up. Blocks; raises `CheckpointError`."""
        # The runner checks the size, since it knows the device and the dtype.
        check_servable(locate(config.model, config.revision, weights=False), memory=math.inf)
        checkpoint = locate(config.model, config.revision, weights=True)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self.runner = runner = self._thread.submit(Runner, config, checkpoint).result()
        self.store, self.identity = runner.store, runner.identity
        self._index_dtype = config.index_dtype
        self._matchers = Matchers(checkpoint)
        digester = LocalDigester(self.store)
        # Otherwise a row's rounding depends on the step's shape, which drafts change.
        speculate = config.speculate if runner.options.deterministic else 0
        super().__init__(
            runner.layout, runner.sizes, runner.max_length, checkpoint.vocab_size, config, digester, speculate
        )

    @property
    def answer_identity(self) -> Mapping[str, str]:
        identity = {**self.identity, "index_dtype": self._index_dtype}
        # Deterministic mode promises the same bits, which other kernels would not give.
        if not self.runner.options.deterministic:
            identity.pop("kernels", None)
        return identity

    async def _compute(self, work: Mapping[PagedSequence, ChunkInput]) -> list[Output]:
        return await asyncio.wrap_future(self._thread.submit(self.runner.step, list(work.values())))

    async def _matcher(self, request: Request) -> Matcher:
        return await self._matchers.matcher(request)
