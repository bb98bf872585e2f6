"""A worker whose own parts fail or hang, while its process lives."""

import asyncio
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.engines import random_tokens, request
from tests.support.pools import pools, read
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import until
from transfer.handoff.peer import HandoffFailed
from transfer.protocol.settings import HandoffSettings
from workers.api.config import EngineConfig, WorkerConfig
from workers.api.request import Finish
from workers.server import worker as module


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("model"))


async def test_a_source_whose_engine_crashes_drops_its_leases_and_tells_its_sinks(model):
    async with pools(model, prefill=1, decode=1, chunk_tokens=32) as made:
        source, sink = made.workers
        source._engine._scheduler.schedule = partial(
            _crash_if_pinned, source, source._engine._scheduler.schedule
        )
        reserve = partial(sink._engine.reserve, request(random_tokens(200)))
        with pytest.raises(HandoffFailed, match=r"failed: .*out of order"):
            await sink._handoffs.pull(source.address, 199, reserve)
        assert (source._handoffs.leases, source.status().pages.pinned) == (0, 0)
        with pytest.raises(HandoffFailed, match="failed: the source is unhealthy"):
            await sink._handoffs.pull(source.address, 199, reserve)


def _crash_if_pinned(worker, schedule):
    if worker.status().pages.pinned:
        raise RuntimeError("out of order")
    return schedule()


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_fence_that_never_passes_makes_its_worker_unhealthy(model, role):
    async with pools(model, prefill=1, decode=2) as made:
        hung = next(worker for worker in made.workers if worker.status().role == role)
        fenced = asyncio.Event()
        hung._shards[0].fence = lambda: fenced.set() or asyncio.Future()
        streams = [made.start(request(random_tokens(50, seed))) for seed in range(4)]
        await fenced.wait()
        hung._config = replace(hung._config, hang_seconds=1)
        await until(lambda: "a fence or a digest" in hung.status().health_problem, "the hang to show", 15)
        assert {(await read(stream)).finish for stream in streams} == {Finish.LENGTH}


async def test_a_model_that_never_loads_fails_the_start(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(module, "load_engine", lambda config: over.wait(5))
    with pytest.raises(module.Unhealthy, match="raise --start-seconds"):
        await module.start_worker(WorkerConfig("decode", EngineConfig(""), start_seconds=0.01))
    over.set()


@pytest.fixture
def cold(model, monkeypatch):
    """A worker's config, whose engine has batches to warm up with and calls `before_step`."""
    config = WorkerConfig("decode", EngineConfig(str(model)), HandoffSettings(transport="grpc"))
    engine, shards = module.load_engine(config)
    engine.warm_up_batches = [[request([5] * 20, 2), request([6], 3)], [request([7], 4)]]
    made, step = SimpleNamespace(config=config, engine=engine, before_step=None), engine._step

    async def slow_step():
        await engine._step_loop.wait_for_model(made.before_step())
        return await step()

    monkeypatch.setattr(engine, "_step", slow_step)
    monkeypatch.setattr(module, "load_engine", lambda config: (engine, shards))
    return made


async def test_steps_past_the_hang_limit_are_over_before_a_worker_is_ready(cold):
    cold.before_step = lambda: asyncio.sleep(0 if cold.engine.stats().generated_tokens else 0.2)
    worker = await module.start_worker(replace(cold.config, hang_seconds=0.1))
    assert cold.engine.stats().generated_tokens == 9
    assert worker.status().healthy
    await worker.stop()


async def test_a_warm_up_that_never_ends_fails_the_start(cold):
    cold.before_step = asyncio.Future
    with pytest.raises(module.Unhealthy, match=r"warmed up in 0.2 s; raise --start-seconds"):
        await module.start_worker(replace(cold.config, start_seconds=0.2))


async def test_a_kernel_that_does_not_compile_fails_the_start(cold):
    async def fail():
        raise RuntimeError("no nvcc")

    cold.before_step = fail
    with pytest.raises(module.Unhealthy, match=r"did not warm up: .*no nvcc"):
        await module.start_worker(cold.config)
