"""Workers on real vLLM, without Ray. Run as a module, it is one worker, whose config comes on its input."""

import asyncio
import contextlib
import os
import pickle
import sys
from collections import defaultdict
from importlib.util import find_spec

import pytest

from orchestrator.operations.samples import Samples
from tests.support.engines import Answer
from tests.support.paths import ROOT
from tests.support.tiny_llama import write_tiny_llama
from transfer.protocol.settings import HandoffSettings
from workers.api.client import WorkerClient
from workers.api.config import EngineConfig, WorkerConfig
from workers.api.request import Finish
from workers.engines.registry import load_engine
from workers.server.worker import Worker, start_worker

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM: run `make test-vllm`")

BLOCK, WINDOW = 32, 48
OPTIONS = {
    "block_size": BLOCK,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 32,
    "kv_cache_memory_bytes": 32 << 20,
}
V2_RUNNER = {
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    "TRITON_INTERPRET": "1",
    "PYTHONPATH": f"{ROOT}:{ROOT / 'tests/support/v2_runner'}",
}
"""A process that starts with these has the model runner of GPUs, and like them schedules a step ahead."""


def write_hybrid(path):
    """A tiny Llama with sliding and full layers, which vLLM keeps in two cache groups."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    return write_tiny_llama(path, architectures=["LlamaForCausalLM"], head_dim=32, **layers)


def worker_config(role, model, options=None, **handoff):
    engine = EngineConfig(str(model), dtype="float32", engine="vllm", vllm_options=OPTIONS | (options or {}))
    return WorkerConfig(role, engine, HandoffSettings(**handoff))


async def stop_here(worker, engine):
    """Wait for vLLM to shut down too: it destroys this process's groups, even those of the next engine."""
    await worker.stop()
    await asyncio.to_thread(engine._executor._thread.shutdown)


@contextlib.asynccontextmanager
async def worker_here(config):
    """A worker in this process, which can have one at a time. Gives its `Remote` and its engine."""
    engine, shards = await asyncio.to_thread(load_engine, config)
    worker = Worker(config, engine, shards)
    await worker.start()
    remote = Remote(worker.address)
    try:
        yield remote, engine
    finally:
        await remote.client.close()
        await stop_here(worker, engine)


class Tap:
    """A shard whose next reads are each followed by a fault."""

    def __init__(self, shard):
        self.shard, self.faults = shard, []

    def __getattr__(self, name):
        return getattr(self.shard, name)

    async def read(self, peer, plane, theirs, ours):
        await self.shard.read(peer, plane, theirs, ours)
        if self.faults:
            await self.faults.pop()(plane, ours)

    async def damage(self, plane, pages):
        data = bytearray(await self.gather(plane, pages[:1]))
        data[3] ^= 0x7F
        await self.scatter(plane, pages[:1], bytes(data))


class Remote:
    """Asks one worker, as a router would."""

    def __init__(self, address):
        self.address = address
        self.client = WorkerClient(address)
        self._queues = defaultdict(asyncio.Queue)
        self._session = self.client.session(self._receive, lambda reason: None)

    def _receive(self, outputs):
        for output in outputs:
            self._queues[output.request_id].put_nowait(output)

    async def ask(self, request, *sources):
        answer = await self.outcome(request, *sources)
        assert not answer.outputs[-1].error, answer.outputs[-1].error
        return answer

    async def outcome(self, request, *sources):
        self._session.start(request, [source.address for source in sources])
        outputs = []
        while not outputs or not outputs[-1].finish:
            outputs.append(await self._queues[request.id].get())
        return Answer(outputs)

    @contextlib.asynccontextmanager
    async def stopped(self, request, after):
        """Stop a request for a move, once it has `after` tokens. Gives the answer so far."""
        self._session.start(request, [])
        outputs = []
        while (output := await self._queues[request.id].get()).finish is not Finish.MOVED:
            assert not output.finish, output
            outputs.append(output)
            if len(outputs) == after:
                self._session.move(request.id)
        yield Answer(outputs)
        self._session.cancel(request.id)

    async def metric(self, name, **labels):
        return Samples((await self.client.status(metrics=True)).metrics).total(name, **labels)

    async def until(self, condition):
        """Wait for a status that meets `condition`."""
        async with asyncio.timeout(60):
            while not condition(status := await self.client.status()):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return status

    async def idle(self):
        """No block is lost: each is free or cached. Returns how many there are."""

        def idle(status):
            pages = status.pages
            return not (status.running or status.waiting or pages.live or pages.pinned or pages.quarantined)

        pages = (await self.until(idle)).pages
        return pages.free + pages.cached


@contextlib.asynccontextmanager
async def worker_process(config, environment=None):
    """Starts at once, and gives a function that waits for the worker's `Remote`."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, stdin=pipe, stdout=pipe, env=os.environ | (environment or {})
    )
    process.stdin.write(pickle.dumps(config))
    remotes = []

    async def ready():
        address = (await process.stdout.readline()).decode().strip()
        assert address, "the worker did not start"
        remotes.append(Remote(address))
        remotes[0].process = process
        return remotes[0]

    try:
        yield ready
    finally:
        for remote in remotes:
            await remote.client.close()
        # Ranks end with their worker.
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _main():
    # vLLM logs to standard output.
    announcements = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = await start_worker(pickle.load(sys.stdin.buffer))
    print(worker.address, file=announcements, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_main())
