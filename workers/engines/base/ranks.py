"""Calls from a worker to a tensor-parallel rank, which is where the pages are and may be another process."""

import asyncio
import itertools
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from transfer.pages.seals import Digests
from transfer.pages.staging import Staged
from transfer.protocol.handshake import ShardInfo
from transfer.rpc.tasks import Tasks
from transfer.transports.base import ReadFailed

_GONE = "a tensor-parallel rank has ended"


class ForwardingShard:
    """A `Shard` but for its fence, which each engine has its own way to."""

    host_store = None

    def __init__(self, rank: "RankConnection", number: int, info: ShardInfo) -> None:
        self.info, self.lost = info, rank.lost
        self._rank = rank
        self._number = number

    def digests(self, plane: str, pages: Sequence[int]) -> Awaitable[Digests]:
        return self._call("digests", plane, list(pages))

    def copy_out(self, plane: str, pages: Sequence[int], into: Staged) -> Awaitable[None]:
        return self._call("copy_out", plane, list(pages), into)

    def copy_in(self, plane: str, pages: Sequence[int], data: Staged) -> Awaitable[None]:
        return self._call("copy_in", plane, list(pages), data)

    def gather(self, plane: str, pages: Sequence[int]) -> Awaitable[bytes]:
        return self._call("gather", plane, list(pages))

    def scatter(self, plane: str, pages: Sequence[int], data: bytes) -> Awaitable[None]:
        return self._call("scatter", plane, list(pages), data)

    def connect(self, peer: ShardInfo) -> Awaitable[str]:
        return self._call("connect", peer)

    def read(self, peer: str, plane: str, theirs: Sequence[int], ours: Sequence[int]) -> Awaitable[None]:
        return self._call("read", peer, plane, list(theirs), list(ours))

    def disconnect(self, peer: str) -> Awaitable[None]:
        return self._call("disconnect", peer)

    def close(self) -> None:
        """Closes all of the rank's shards."""
        self._rank.close()

    def _call(self, method: str, *arguments: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(self._rank.submit(method, self._number, *arguments))


class RankConnection:
    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        self._connection = Connection(self._socket.dup().detach())
        self._numbers = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._sender = ThreadPoolExecutor(1, "baton-shard")
        self.lost = _running()
        """Ends when the rank does."""
        threading.Thread(target=self._listen, name="baton-shard", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        result, number = _running(), next(self._numbers)
        with self._lock:
            if self.lost.done():
                result.set_exception(ReadFailed(_GONE))
            else:
                self._calls[number] = result
                # If the send fails, so does the listener, which ends every call.
                self._sender.submit(self._connection.send, (number, method, arguments))
        return result

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result, failure = self._connection.recv()
                if failure:
                    self._calls.pop(number).set_exception(failure)
                else:
                    self._calls.pop(number).set_result(result)
        # The engine stops with the rank, so no page that a read may yet write to is used again.
        with self._lock:
            self.lost.set_result(None)
        for call in self._calls.values():
            call.set_exception(ReadFailed(_GONE))
        self._sender.shutdown()
        self._connection.close()


async def answer_calls(connection: Connection, call: Callable[[str, Any], Awaitable[Any]]) -> None:
    """The rank's end. Runs each method with its arguments, many at once, until the worker has gone."""
    loop, tasks, closed = asyncio.get_running_loop(), Tasks(), asyncio.Event()

    async def answer(number: int, method: str, arguments: Any) -> None:
        result, failure = None, None
        try:
            result = await call(method, arguments)
        except Exception as error:
            failure = error if isinstance(error, ReadFailed) else RuntimeError(str(error))
        with suppress(OSError):
            connection.send((number, result, failure))

    def receive() -> None:
        try:
            tasks.spawn(answer(*connection.recv()))
        except (EOFError, OSError):
            loop.remove_reader(connection)
            closed.set()

    loop.add_reader(connection, receive)
    # uvloop has made it non-blocking, which would break off a message that is not there all at once.
    os.set_blocking(connection.fileno(), True)
    await closed.wait()
    await tasks.cancel()


def _running() -> Future[Any]:
    """A future that those who wait for it cannot cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
