"""Workers on real SGLang, without Ray. Each is in this process; its schedulers are not."""

import asyncio
import contextlib
import os
from importlib.util import find_spec
from unittest import mock

import pytest

from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import Remote, Tap
from transfer.protocol.settings import HandoffSettings
from workers.api.config import EngineConfig, WorkerConfig
from workers.engines.registry import load_engine
from workers.server.worker import Worker

needs_sglang = pytest.mark.skipif(find_spec("sglang") is None, reason="needs SGLang: run `make test-sglang`")

PAGE, CHUNK = 16, 64


def write_model(path):
    return write_tiny_llama(path, architectures=["LlamaForCausalLM"], head_dim=32)


def model_package(name="llama"):
    return {"SGLANG_EXTERNAL_MODEL_PACKAGE": f"tests.support.sglang_models.{name}"}


def worker_config(role, model, options=None, handoff=None, **engine):
    sizes = {"page_tokens": PAGE, "chunk_tokens": CHUNK, "cache_tokens": 8192, "max_sequences": 32}
    engine = EngineConfig(str(model), engine="sglang", sglang_options=options or {}, **sizes | engine)
    return WorkerConfig(role, engine, HandoffSettings(**handoff or {}))


class TappedWorker(Remote):
    """A worker as a router sees it, with its engine and a `Tap` on each shard."""

    def __init__(self, worker, engine, taps):
        super().__init__(worker.address)
        self.worker, self.engine, self.taps = worker, engine, taps


@contextlib.asynccontextmanager
async def workers(*configs, models="llama"):
    """They start side by side. `models` is their package in tests/support/sglang_models."""
    loading = [asyncio.to_thread(load_engine, config) for config in configs]
    with mock.patch.dict(os.environ, model_package(models)):
        loaded = await asyncio.gather(*loading, return_exceptions=True)
    async with contextlib.AsyncExitStack() as stack:
        for each in loaded:
            if not isinstance(each, BaseException):
                stack.callback(each[0].close)
        started = []
        for config, each in zip(configs, loaded, strict=True):
            if isinstance(each, BaseException):
                raise each
            engine, taps = each[0], [Tap(shard) for shard in each[1]]
            worker = Worker(config, engine, taps)
            await worker.start()
            stack.push_async_callback(worker.stop)
            started.append(TappedWorker(worker, engine, taps))
            stack.push_async_callback(started[-1].client.close)
        yield started


@contextlib.contextmanager
def wiping(sink, plane):
    """Zeroes one plane of each handoff, after its digests have been checked."""
    engine, add, tasks = sink.engine, sink.engine.add, []

    async def wipe_and_add(asked, committed):
        pages = list(committed.reservation.empty[plane].values())
        await sink.taps[0].scatter(plane, pages, bytes(len(pages) * engine.layout[plane].page_bytes))
        add(asked, committed)

    with mock.patch.object(
        engine, "add", lambda *given: tasks.append(asyncio.create_task(wipe_and_add(*given)))
    ):
        yield
