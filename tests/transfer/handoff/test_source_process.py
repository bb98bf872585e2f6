"""A source in another process, which dies or stops under a sink."""

import asyncio
import os
import signal
import sys

import pytest
from nixl import _bindings as nixl

from tests.support.paths import ROOT
from tests.support.pattern import node
from tests.support.waiting import until
from transfer.handoff.peer import HandoffFailed
from transfer.protocol.messages import Cause

SOURCE = """
import asyncio
from tests.support.pattern import node

async def main():
    async with node() as source:
        print("address", source.address, flush=True)
        await asyncio.Future()

asyncio.run(main())
"""
TOKENS = list(range(37))


@pytest.fixture
async def source():
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", SOURCE, cwd=ROOT, stdout=-1)
    async for line in process.stdout:
        if line.startswith(b"address"):
            break
    yield process, line.split()[1].decode()
    if process.returncode is None:
        process.kill()
    await process.wait()


@pytest.mark.parametrize("transport", ["nixl", "grpc"])
async def test_a_source_that_stops_and_then_dies_strands_no_page(source, transport):
    process, address = source
    async with node(transport=transport, silence_seconds=2) as sink:
        await sink.fetch(address, TOKENS)

        os.kill(process.pid, signal.SIGSTOP)
        with pytest.raises(HandoffFailed) as failure:
            await sink.pull(address, TOKENS)
        assert failure.value.cause is Cause.SILENT
        await until(sink.engine.is_idle)
        os.kill(process.pid, signal.SIGCONT)
        await sink.fetch(address, TOKENS)

        name = "read" if transport == "nixl" else "scatter"
        write = getattr(sink.shards[0], name)

        async def kill_first(*args):
            if process.returncode is None:
                os.kill(process.pid, signal.SIGKILL)
            await process.wait()
            await write(*args)

        setattr(sink.shards[0], name, kill_first)
        with pytest.raises(HandoffFailed):
            await sink.pull(address, TOKENS)
        await until(sink.engine.is_idle)


async def test_nixl_forgets_a_source_that_dies_while_nothing_is_read(source):
    """For as long as NIXL has a peer's keys, UCX may keep its GPU memory from its replacement."""
    process, address = source
    async with node() as sink:
        await sink.fetch(address, TOKENS)
        agent = sink.shards[0]._agent
        (name,) = agent._peers

        def is_known():
            return agent._agent.checkRemoteMD(name, nixl.nixlXferDList(nixl.DRAM_SEG)) == nixl.NIXL_SUCCESS

        assert is_known()
        process.kill()
        await until(lambda: not is_known())
