"""Compiles requests' grammars off the event loop, so that one tenant's costly ones hold up no other's."""

import asyncio
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

from workers.api.request import Request
from workers.checkpoint.files import Checkpoint
from workers.engines.base.grammar import Matcher, grammar_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

THREADS_PER_TENANT = 2


@dataclass
class _Compilation:
    future: Future[Matcher]
    requests: int = 0


class Matchers:
    """Makes matchers for one model. The tokenizer is loaded when first needed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()
        self._threads: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, THREADS_PER_TENANT, thread_name_prefix="grammar")
        )
        self._compilations: dict[tuple[str, str], _Compilation] = {}

    async def matcher(self, request: Request) -> Matcher:
        """A tenant's requests share a compilation. One that all of them have left does not start."""
        assert request.grammar is not None
        key, threads = (request.tenant, request.grammar), self._threads[request.tenant]
        if key not in self._compilations:
            self._compilations[key] = _Compilation(threads.submit(self._compile, request.grammar))
        compilation = self._compilations[key]
        compilation.requests += 1
        try:
            start = await asyncio.shield(asyncio.wrap_future(compilation.future))
            return await asyncio.wrap_future(threads.submit(start.after, request.generated))
        finally:
            compilation.requests -= 1
            if not compilation.requests:
                self._compilations.pop(key).future.cancel()

    def _compile(self, grammar: str) -> Matcher:
        from tokenizers import Tokenizer

        with self._lock:
            if self._tokenizer is None:
                checkpoint = self._checkpoint
                tokenizer = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
                tokenizer.no_padding()
                tokenizer.no_truncation()
                self._tokenizer = grammar_tokenizer(tokenizer, checkpoint.vocab_size, checkpoint.stop_tokens)
        return Matcher.compile(self._tokenizer, grammar)
