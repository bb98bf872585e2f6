"""`baton serve --engine vllm`, with real prefill and decode actors, beside a plain `vllm serve`."""

import json
from types import SimpleNamespace

import httpx
import pytest

from tests.support.cluster import serve
from tests.support.completions import body_of, complete_all, prompt_of
from tests.support.vllm_workers import needs_vllm, write_hybrid
from workers.checkpoint.files import locate

pytestmark = [needs_vllm, pytest.mark.full, pytest.mark.timeout(1800)]

LENGTHS = [2, 5, 17, 31, 32, 33, 34, 48, 49, 50, 64, 65, 81, 129, 130, 200]
COUNT = 12
OPTIONS = {"block_size": 32, "max_num_batched_tokens": 128, "kv_cache_memory_bytes": 256 << 20}


def single_vllm(model, prompts, *flags):
    """Each prompt's tokens and logprobs, one request at a time."""
    from benchmarks.vllm_connector import servers

    command = ["vllm", "serve", str(model), "--served-model-name=test", "--dtype=float32", "--enforce-eager"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    with servers([([*command, "--max-model-len=1024", *flags], {})]) as (url,):
        for prompt in prompts:
            body = body_of(SimpleNamespace(model="test"), prompt, COUNT)
            reply = httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)
            (choice,) = reply.raise_for_status().json()["choices"]
            yield choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("name", ["smollm2", "hybrid"])
def test_sixteen_at_once_give_its_tokens_and_logprobs_without_recomputing(name, tmp_path):
    hub = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = write_hybrid(tmp_path) if name == "hybrid" else locate(hub, weights=True).path
    prompts = [prompt_of(length, name) for length in LENGTHS]
    expected = list(single_vllm(model, prompts))
    flags = {"dtype": "float32", "max_length": 1024, "threads": 1, "vllm_options": json.dumps(OPTIONS)}
    with serve(model, engine="vllm", **flags) as baton:
        answers = complete_all(baton, prompts, COUNT)
        assert baton.metric("baton_prompt_tokens_total", role="decode") == len(prompts)
        assert baton.metric("baton_prompt_tokens_total", role="prefill") == sum(LENGTHS) - len(prompts)
        assert baton.metric("baton_transfer_bytes_total", plane="kv", transport="nixl")
        assert bool(baton.metric("baton_transfer_bytes_total", plane="window")) == (name == "hybrid")
        baton.wait_idle()
    for answer, (tokens, logprobs) in zip(answers, expected, strict=True):
        assert answer.tokens == tokens
        assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)
