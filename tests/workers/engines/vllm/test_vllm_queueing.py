"""vLLM's own scheduler, in a small pool, under the rules that hold for every engine."""

import asyncio
from types import SimpleNamespace

import pytest
import pytest_asyncio

from tests.support import queueing
from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import BLOCK, Remote, needs_vllm, stop_here, worker_config
from workers.engines.registry import load_engine
from workers.server.worker import Worker

pytestmark = [needs_vllm, pytest.mark.asyncio(loop_scope="module")]

TOKENS = 1024


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def small(tmp_path_factory):
    model = write_tiny_llama(
        tmp_path_factory.mktemp("model"), architectures=["LlamaForCausalLM"], head_dim=32
    )
    options = {"num_gpu_blocks_override": TOKENS // BLOCK + 1, "max_model_len": TOKENS}
    config = worker_config("decode", model, options, transport="grpc")
    engine, shards = await asyncio.to_thread(load_engine, config)
    worker = Worker(config, engine, shards)
    await worker.start()
    remote = Remote(worker.address)
    yield SimpleNamespace(engine=engine, remote=remote)
    await remote.client.close()
    await stop_here(worker, engine)


async def test_priority_stays_within_a_tenant(small):
    await queueing.check_that_priority_stays_within_a_tenant(small.engine, small.remote.outcome, TOKENS)


async def test_quarantine_blocks_nothing_that_fits(small):
    await queueing.check_that_quarantine_blocks_nothing_that_fits(small.engine, small.remote.outcome, TOKENS)
    assert await small.remote.idle() == TOKENS // BLOCK
