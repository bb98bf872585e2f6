"""A prefill and a decode worker in this process, on the scripted V4 of `vllm_v4`, and their checks."""

import asyncio
import contextlib
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.support.engines import request
from tests.support.vllm_workers import Remote, stop_here
from transfer.protocol.settings import HandoffSettings
from transfer.tiers.settings import TierSettings
from workers.api.config import EngineConfig, WorkerConfig
from workers.api.request import Sampling
from workers.engines.registry import load_engine
from workers.server.worker import Worker

# `make test-vllm-newest` puts the official release's source ahead of the CPU build of 0.32.
ON_NEWEST = bool((_vllm := find_spec("vllm")) and "official" in Path(_vllm.origin).parts)


@contextlib.asynccontextmanager
async def _worker(role, model, megabytes, transport, speculation, tiers):
    from tests.support.vllm_v4 import ScriptedExecutor

    options = {
        "distributed_executor_backend": ScriptedExecutor,
        "kv_cache_dtype": "fp8",
        "kv_cache_memory_bytes": megabytes << 20,
        "speculative_config": speculation and dict(speculation),
    }
    engine = EngineConfig(str(model), dtype="bfloat16", engine="vllm", vllm_options=options)
    config = WorkerConfig(
        role, engine, HandoffSettings(transport=transport, silence_seconds=60), tiers=tiers or TierSettings()
    )
    engine, shards = await asyncio.to_thread(load_engine, config)
    worker = Worker(config, engine, shards)
    await worker.start()
    remote = Remote(worker.address)
    remote.worker = worker
    remote.engine, remote.device, remote.blocks = engine, ScriptedExecutor.latest, await remote.idle()
    yield remote
    await remote.client.close()
    await stop_here(worker, engine)


@contextlib.asynccontextmanager
async def v4_pair(
    folder, transport="nixl", speculation=None, of_source=None, megabytes=(250, 200), tiers=None
):
    """`of_source` has what only the source adds to `speculation`."""
    from tests.support.vllm_v4 import write_flash

    model = write_flash(folder, speculation and speculation["method"])
    async with (
        _worker(
            "prefill", model, megabytes[0], transport, speculation and speculation | (of_source or {}), tiers
        ) as source,
        _worker("decode", model, megabytes[1], transport, speculation, tiers) as sink,
    ):
        yield SimpleNamespace(source=source, sink=sink)


def greedy(prompt, count=2):
    return request(prompt, count, Sampling(temperature=0))


async def assert_right(pair, *asked):
    answers = await asyncio.gather(*(pair.sink.ask(one, pair.source) for one in asked))
    await assert_answered(pair, asked, answers)


async def assert_answered(pair, asked, answers):
    from tests.support.vllm_v4 import next_token

    for one, answer in zip(asked, answers, strict=True):
        assert answer.tokens == [next_token([*one.prompt, *answer.tokens[:i]]) for i in range(one.max_tokens)]
    for worker in (pair.source, pair.sink):
        assert worker.device.wrong == []
        assert await worker.idle() == worker.blocks


async def _traffic(pair):
    """The bytes that have moved either way, and the prompt tokens that either worker has computed."""
    names = "baton_transfer_bytes_total", "baton_prompt_tokens_total"
    return np.array([await pair.source.metric(name) + await pair.sink.metric(name) for name in names])


async def turn(pair, prompt, count=2):
    """Returns the answer, the bytes that it moved, and the prompt tokens that it computed."""
    before, asked = await _traffic(pair), greedy(prompt, count)
    answer = await pair.sink.ask(asked, pair.source)
    await assert_answered(pair, [asked], [answer])
    return answer, *(await _traffic(pair) - before)
