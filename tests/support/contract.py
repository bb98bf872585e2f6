"""One deployment for each engine that the contract covers, on one tiny model, and checks that share it."""

import contextlib
import json
from itertools import islice

import pytest

from tests.support.cluster import serve
from tests.support.completions import complete, prompt_of, streaming
from tests.support.sglang_workers import model_package, needs_sglang
from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import V2_RUNNER, needs_vllm
from tests.support.waiting import wait_for

PAGE, CONTEXT = 32, 4096
ENGINES = [
    "torch",
    pytest.param("vllm-v2", marks=needs_vllm),
    pytest.param("vllm-v1", marks=[needs_vllm, pytest.mark.full]),
    pytest.param("sglang", marks=needs_sglang),
]
_VLLM = {"engine": "vllm", "vllm_options": json.dumps({"kv_cache_memory_bytes": 32 << 20})}
_OPTIONS = {
    "torch": {"cache_tokens": 16384},
    # A worker has the variables of its Ray.
    "vllm-v2": _VLLM | {"embedded": True, "env": V2_RUNNER},
    "vllm-v1": _VLLM,
    # Its requests wait for the only prefill worker's successor.
    "sglang": {"engine": "sglang", "replacement_seconds": 400, "embedded": True, "env": model_package()},
}


@contextlib.contextmanager
def deploy(engine, folder, **options):
    model = write_tiny_llama(folder, architectures=["LlamaForCausalLM"], head_dim=32)
    common = {"dtype": "float32", "page_tokens": PAGE, "chunk_tokens": 128, "threads": 1}
    with serve(model, **common | _OPTIONS[engine] | options) as baton:
        assert ("Using V2 Model Runner" in baton.log()) == (engine == "vllm-v2")
        yield baton


def assert_answers_outlive(baton, count, event, counter):
    """The context `event` is entered amid `count` seeded answers, and left once `counter` has risen."""
    settings = {"temperature": 1, "seed": 5, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
    prompts = [prompt_of(20, (counter, count, number)) for number in range(count)]
    before, sent = baton.metric(counter), baton.metric("baton_output_tokens_total")
    with contextlib.ExitStack() as open_streams:
        streams = [open_streams.enter_context(streaming(baton, each, 3900, **settings)) for each in prompts]
        # So that a page of each answer is cached.
        answers = [list(islice(stream, PAGE)) for stream in streams]
        with event:
            wait_for(lambda: baton.metric(counter) > before, counter)
        most = int(baton.metric("baton_output_tokens_total") - sent) - PAGE * (count - 1)
        for answer, stream in zip(answers, streams, strict=True):
            answer += islice(stream, most + 10 - PAGE)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == complete(baton, prompt, len(answer), cache_salt="quiet", **settings).tokens
    baton.wait_idle()
