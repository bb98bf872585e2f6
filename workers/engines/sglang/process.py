"""The worker's end of SGLang's processes: it starts them, talks to them and ends them."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path

from workers.engines.sglang.messages import SOCKET_VARIABLE, Command, Failure, Hello, Report

_LAUNCHER = "workers.engines.sglang.ranks.launch"
_LOOK_SECONDS = 0.2
_LENGTH_BYTES = 4
"""Before each message, as a `Connection` at the other end has it."""


class SglangFailed(RuntimeError):
    pass


class Schedulers:
    """One for each tensor-parallel rank. They end with this process."""

    def __init__(self, arguments: object, environment: Mapping[str, str]) -> None:
        """Returns at once. `arguments` go to the launcher."""
        self._folder = tempfile.TemporaryDirectory(prefix="baton-sglang-")
        address = str(Path(self._folder.name, "worker"))
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._sockets: list[socket.socket] = []
        self._unsent = bytearray()
        self._write: Callable[[bytes], None] = self._unsent.extend
        started: Future[subprocess.Popen[bytes]] = Future()
        variables = {**environment, SOCKET_VARIABLE: address}
        threading.Thread(target=_parent, args=(started, variables), name="baton-sglang", daemon=True).start()
        self._process = started.result()
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps(arguments))
        self._process.stdin.flush()

    @property
    def pid(self) -> int:
        return self._process.pid

    def greet(self) -> list[Hello]:
        """Block until every rank has loaded the model. Raises `SglangFailed`."""
        ranks: dict[int, tuple[Hello, socket.socket]] = {}
        self._listener.settimeout(_LOOK_SECONDS)
        while True:
            code = self._process.returncode
            try:
                connected, _ = self._listener.accept()
            except TimeoutError:
                if code is None:
                    continue
                raise SglangFailed(
                    f"SGLang ended with status {code} as it started; the log has the cause"
                ) from None
            self._sockets.append(connected)
            with Connection(os.dup(connected.fileno())) as connection:
                hello: Hello | Failure = connection.recv()
            if isinstance(hello, Failure):
                raise SglangFailed(f"SGLang did not start: {hello.detail}")
            ranks[hello.rank] = hello, connected
            if len(ranks) == hello.ranks:
                self._listener.close()
                self._sockets = [ranks[rank][1] for rank in range(len(ranks))]
                return [ranks[rank][0] for rank in range(len(ranks))]

    def send(self, command: Command) -> None:
        """Never blocks, though a scheduler reads only between its steps."""
        data = pickle.dumps(command)
        self._write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def listen(self, receive: Callable[[Sequence[Report]], None]) -> None:
        """Until cancelled. Raises `SglangFailed` once a rank has ended."""
        streams = [await asyncio.open_unix_connection(sock=each.dup()) for each in self._sockets]
        self._write = streams[0][1].write
        self._write(bytes(self._unsent))
        readers = [asyncio.create_task(_read(reader, receive)) for reader, _ in streams]
        try:
            await asyncio.gather(*readers)
        finally:
            self._write = lambda _: None
            for task, (_, writer) in zip(readers, streams, strict=True):
                task.cancel()
                writer.close()

    def close(self) -> None:
        self._process.kill()
        for each in (self._listener, *self._sockets):
            each.close()
        self._folder.cleanup()


def _parent(started: "Future[subprocess.Popen[bytes]]", environment: Mapping[str, str]) -> None:
    """SGLang has Linux kill it when the thread that started it ends, so this one stays."""
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", _LAUNCHER], stdin=subprocess.PIPE, env=environment
        )
    except OSError as error:
        started.set_exception(error)
    else:
        with process:
            started.set_result(process)
            process.wait()


async def _read(reader: asyncio.StreamReader, receive: Callable[[Sequence[Report]], None]) -> None:
    while True:
        try:
            data = await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES)))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise SglangFailed("SGLang's scheduler has ended; the log has the cause") from None
        receive(pickle.loads(data))
