"""Calls from a worker to a rank, over a real socket."""

import asyncio
import threading
from multiprocessing.connection import Listener

import pytest
import uvloop

from workers.engines.base.ranks import RankConnection, answer_calls


@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, uvloop.new_event_loop])
def test_calls_and_answers_may_be_larger_than_the_sockets_buffer(tmp_path, new_loop):
    """Importing SGLang makes uvloop the default."""

    async def echo(_, arguments):
        return arguments[0]

    def serve():
        with listener.accept() as connection, asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(answer_calls(connection, echo))

    with Listener(str(tmp_path / "rank"), "AF_UNIX") as listener:
        (thread := threading.Thread(target=serve)).start()
        rank, data = RankConnection(listener.address), bytes(range(256)) * 2**15
        try:
            assert rank.submit("echo", data).result(60) == data
        finally:
            rank.close()
            thread.join()
