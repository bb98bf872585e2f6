"""What a rank does for its worker beside SGLang's loop: reads, digests and compiling grammars."""

import asyncio
import os
import threading
from multiprocessing.connection import Listener
from typing import Any

from transfer.pages.digester import use_device
from transfer.pages.store import PageStore
from transfer.transports.shard import LocalShard
from workers.api.request import Request
from workers.checkpoint.files import Checkpoint
from workers.engines.base.grammar import GrammarError, Matcher
from workers.engines.base.matchers import Matchers
from workers.engines.base.ranks import answer_calls


class RankService:
    """Answers one `RankConnection`, on a thread of its own."""

    def __init__(self, address: str, store: PageStore | None, checkpoint: Checkpoint) -> None:
        self._store = store
        self._matchers = Matchers(checkpoint)
        self._compiled: dict[int, asyncio.Task[Matcher]] = {}
        listener = Listener(address, "AF_UNIX")
        threading.Thread(target=self._run, args=(listener,), name="baton-rank", daemon=True).start()

    def take_matcher(self, room: int) -> Matcher:
        """On the scheduler's thread. The worker has waited for every rank to have it."""
        return self._compiled.pop(room).result()

    def _run(self, listener: Listener) -> None:
        if self._store:
            use_device(self._store.device)
        with listener:
            connection = listener.accept()
        asyncio.run(answer_calls(connection, self._call))
        os._exit(0)

    async def _call(self, method: str, arguments: Any) -> Any:
        match method:
            case "open":
                assert self._store
                self._shard = LocalShard(self._store, *arguments)
                return self._shard.info
            case "compile":
                return await self._compile(*arguments)
            case "forget":
                if task := self._compiled.pop(arguments[0], None):
                    task.cancel()
                return None
            case _:
                return await getattr(self._shard, method)(*arguments[1:])

    async def _compile(self, room: int, request: Request) -> Exception | None:
        task = self._compiled[room] = asyncio.create_task(self._matchers.matcher(request))
        await asyncio.wait([task])
        error = None if task.cancelled() else task.exception()
        return error if error is None or isinstance(error, TimeoutError) else GrammarError(str(error))
