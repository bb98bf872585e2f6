"""A prefill and a decode worker, each in a process that sees one device, as under Ray."""

import asyncio
from dataclasses import replace
from importlib.util import find_spec

import pytest

from orchestrator.operations.findings import of_pair
from tests.support.devices import pair, seeing_only
from tests.support.engines import random_tokens, request
from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import OPTIONS, worker_process
from transfer.rpc.credentials import THIS_PROCESS
from workers.api.checkup_client import ask_for_checkup
from workers.api.config import EngineConfig, WorkerConfig
from workers.engines.registry import LOADERS

pytestmark = pytest.mark.full
LENGTHS = 40, 300
# Its other attention back ends take no float32.
SGLANG_OPTIONS = {"attention_backend": "torch_native", "disable_cuda_graph": True, "mem_fraction_static": 0.3}


# A first start compiles kernels.
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("engine", LOADERS)
def test_an_answer_through_a_handoff_is_that_of_one_worker(engine, device, tmp_path, note, no_rdma):
    pytest.importorskip(engine, reason=f"needs {engine}")
    model = write_tiny_llama(tmp_path, tokenizer=False, architectures=["LlamaForCausalLM"], head_dim=64)
    # In float32 rounding flips no token. The two workers may share a GPU.
    config = EngineConfig(str(model), dtype="float32", device=device, engine=engine, max_length=1024)
    if engine == "vllm":
        config = replace(config, vllm_options=OPTIONS | {"gpu_memory_utilization": 0.2})
    elif engine == "sglang":
        config = replace(config, cache_tokens=4096, sglang_options=SGLANG_OPTIONS)
    else:
        config = replace(config, cache_tokens=4096)

    def start(role, on):
        return worker_process(WorkerConfig(role, config), seeing_only(on) | {"TRITON_INTERPRET": "0"})

    async def check():
        here, there = pair(device)
        async with start("prefill", there) as prefill_ready, start("decode", here) as decode_ready:
            prefill, decode = await prefill_ready(), await decode_ready()
            # SGLang's decode worker computes no prompt.
            single = prefill if engine == "sglang" else decode
            for length in LENGTHS:
                alone = await single.ask(request(random_tokens(length), salt=b"alone"))
                handed = await decode.ask(request(random_tokens(length)), prefill)
                assert handed.tokens == alone.tokens
                assert handed.logprobs == pytest.approx(alone.logprobs, abs=0.02)
            # After a failed handoff, the decode worker would have computed the same answer itself.
            assert await decode.metric("baton_handoffs_total", outcome="committed") == len(LENGTHS)
            assert await decode.metric("baton_handoffs_total") == len(LENGTHS)
            report = await ask_for_checkup(decode.address, THIS_PROCESS, {"prefill": prefill.address})
        (timed,) = report["pairs"]
        note(f"{engine}, {there} to {here}: {of_pair('decode', timed, timed['seconds']).text}")
        assert timed["transport"] == ("nixl" if find_spec("nixl") else "grpc")

    asyncio.run(check())
