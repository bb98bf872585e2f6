"""Compiles requests' grammars off the event loop, so that one tenant's costly ones hold up no other's."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

from workers.api.request import Request
from workers.checkpoint.files import Checkpoint
from workers.engines.base.grammar import Matcher, grammar_tokenizer
from workers.engines.base.limits import Limit, MinTokens, Thinking

if TYPE_CHECKING:
    from llguidance import LLTokenizer

THREADS_PER_TENANT = 2
GRAMMAR_SECONDS = 60.0


class _Threads:
    """One tenant's."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(THREADS_PER_TENANT, thread_name_prefix="grammar")
        self.last_start = -math.inf


class _Task:
    """Its clock starts when a thread takes it. In the queue it gives up only if the threads are stuck."""

    def __init__(self, threads: _Threads, work: Callable[[], Matcher]) -> None:
        self._threads, self._queued = threads, time.monotonic()
        self._started: float | None = None
        self._result = asyncio.wrap_future(threads.executor.submit(self._run, work))

    def _run(self, work: Callable[[], Matcher]) -> Matcher:
        self._started = self._threads.last_start = time.monotonic()
        return work()

    async def result(self) -> Matcher:
        """Cancelling this leaves the work to others who wait for it."""
        while not self._result.done():
            since = self._started or max(self._queued, self._threads.last_start)
            if (left := since + GRAMMAR_SECONDS - time.monotonic()) <= 0:
                raise TimeoutError(f"its grammar was not compiled in {GRAMMAR_SECONDS:g} s")
            await asyncio.wait([self._result], timeout=left)
        return self._result.result()

    def cancel(self) -> None:
        self._result.cancel()


@dataclass
class _Compilation:
    task: _Task
    requests: int = 0


class Matchers:
    """Makes matchers for one model. The tokenizer is loaded when first needed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()
        self._vocab_size = checkpoint.vocab_size
        self._threads: defaultdict[str, _Threads] = defaultdict(_Threads)
        self._compilations: dict[tuple[str, str | None], _Compilation] = {}

    async def matcher(self, request: Request) -> Matcher:
        """A tenant's requests share a compilation. One that all of them have left does not start."""
        key, threads = (request.tenant, request.grammar), self._threads[request.tenant]
        if key not in self._compilations:
            self._compilations[key] = _Compilation(_Task(threads, partial(self._compile, request.grammar)))
        compilation = self._compilations[key]
        compilation.requests += 1
        try:
            start = await compilation.task.result()
            replay = _Task(threads, partial(self._replay, start, request))
            try:
                return await replay.result()
            finally:
                replay.cancel()
        finally:
            compilation.requests -= 1
            if not compilation.requests:
                self._compilations.pop(key).task.cancel()

    def _compile(self, grammar: str | None) -> Matcher:
        if grammar is None:
            return Matcher(None, vocab_size=self._vocab_size)
        return Matcher.compile(self._load_tokenizer(), grammar)

    def _replay(self, start: Matcher, request: Request) -> Matcher:
        limits: list[Limit] = []
        if budget := request.thinking_budget:
            tokenizer = self._load_tokenizer()
            limits.append(Thinking.start(budget, lambda token: tokenizer.decode_bytes([token])))
        if request.min_tokens:
            stop_tokens = [token for token in request.stop_tokens if token < self._vocab_size]
            limits.append(MinTokens(request.min_tokens, stop_tokens))
        return start.within(limits).after(request.generated)

    def _load_tokenizer(self) -> "LLTokenizer":
        from tokenizers import Tokenizer

        with self._lock:
            if self._tokenizer is None:
                checkpoint = self._checkpoint
                tokenizer = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
                tokenizer.no_padding()
                tokenizer.no_truncation()
                self._tokenizer = grammar_tokenizer(tokenizer, checkpoint.vocab_size, checkpoint.stop_tokens)
            return self._tokenizer
