"""SmolLM2 on SGLang's prefill and decode schedulers, in real Ray actors. The reference is a single SGLang."""

import itertools
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.servers import started
from benchmarks.sglang_backend.deployments import OPTIONS, flags, launch_server
from tests.support.cluster import BATON, environment, free_port, serve
from tests.support.completions import body_of, complete, complete_all, prompt_of, streaming
from tests.support.sglang_workers import needs_sglang
from tests.support.waiting import wait_for
from workers.checkpoint.files import locate

pytestmark = [needs_sglang, pytest.mark.full, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS = 1, 2, 15, 16, 17, 20, 24, 31, 32, 33, 40, 48, 63, 64, 65, 130
PROMPTS = [prompt_of(length, "together", 40_000) for length in LENGTHS]
LONG = prompt_of(400, "long", 40_000)
TOKENS = 12


@pytest.fixture(scope="module")
def baton():
    settings = {"chunk_tokens": 64, "cache_tokens": 4096, "replacement_seconds": 400, "probe_seconds": 20}
    # The default, which on the other engines would compute the short prompts in place.
    with serve(MODEL, engine="sglang", handoff="auto", threads=1, **settings) as baton:
        yield baton


@pytest.fixture(scope="module")
def single():
    """The tokens and logprobs for each prompt."""
    port, prompts = free_port(), [*PROMPTS, LONG]
    command = launch_server(str(locate(MODEL, weights=True).path), OPTIONS) + flags({"port": port})
    with started(command, {"SGLANG_HOST_IP": "127.0.0.1"}) as server:
        server.wait_for(f"http://127.0.0.1:{port}/model_info")
        sampling = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
        reply = httpx.post(f"http://127.0.0.1:{port}/generate", json=body, timeout=600, trust_env=False)
    rows = (each["meta_info"]["output_token_logprobs"] for each in reply.raise_for_status().json())
    return {
        tuple(prompt): ([token for _, token, _ in row], [logprob for logprob, _, _ in row])
        for prompt, row in zip(prompts, rows, strict=True)
    }


@pytest.fixture(autouse=True)
def no_page_is_lost(baton):
    def pages():
        baton.wait_idle()
        return {row["role"]: sum(row["pages"].values()) for row in baton.workers()}

    before = pages()
    yield
    assert pages() == before
    assert before.keys() == {"prefill", "decode"}


def assert_as_single(answer, single):
    tokens, logprobs = single[tuple(answer.prompt)]
    assert answer.tokens == tokens
    assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


def test_sixteen_at_once_get_the_tokens_and_logprobs_of_a_single_sglang(baton, single):
    before = baton.metric("baton_handoffs_total", outcome="committed")
    for answer in complete_all(baton, PROMPTS, TOKENS):
        assert_as_single(answer, single)
    assert baton.metric("baton_handoffs_total", outcome="committed") - before == len(PROMPTS)
    again = complete(baton, PROMPTS[-1], TOKENS)
    assert_as_single(again, single)
    assert again.cached_tokens == 128


def test_a_chat_follows_a_schema(baton):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    reply = baton.openai().chat.completions.create(
        model=baton.model,
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": schema}},
        temperature=0,
        max_tokens=32,
    )
    assert json.loads(reply.choices[0].message.content)["city"] == "Paris"


def test_scoring_a_prompt_is_refused(baton):
    reply = baton.http.post("/v1/completions", json=body_of(baton, PROMPTS[4], 1, echo=True))
    assert reply.status_code == 400 and "does not support prompt_logprobs" in reply.text


def test_probes_and_the_doctor_cross_the_handoff(baton):
    wait_for(lambda: baton.metric("baton_probes_total", check="handoff", outcome="same"), "a probe", 120)
    assert baton.metric("baton_probes_total", check="own", outcome="same")
    assert not baton.metric("baton_probes_total", outcome="different")
    command = [BATON, "doctor", f"--url={baton.url}"]
    said = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    assert said.returncode == 0 and "nixl" in said.stdout.lower(), said.stdout + said.stderr


def test_a_prompt_outlives_the_only_prefill_worker(baton, single):
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(complete, baton, LONG, TOKENS)
        # A probe's prompt has two pages.
        (victim,) = wait_for(
            lambda: [row for row in baton.workers("prefill") if row["pages"]["pinned"] > 3], "a chunk"
        )
        os.kill(victim["pid"], signal.SIGKILL)
        assert_as_single(answer.result(), single)
    (successor,) = baton.workers("prefill")
    assert successor["id"] != victim["id"]
    assert baton.metric("baton_prompt_tokens_total", worker=successor["id"]) == len(LONG)


def test_a_seeded_stream_outlives_the_only_decode_worker(baton):
    asked, sampling = (PROMPTS[10], 48), {"temperature": 1, "seed": 7, "frequency_penalty": 0.5}
    expected, retries = (
        complete(baton, *asked, **sampling).tokens,
        baton.metric("baton_request_retries_total"),
    )
    (victim,) = baton.workers("decode")
    with streaming(baton, *asked, **sampling) as stream:
        tokens = list(itertools.islice(stream, 6))
        os.kill(victim["pid"], signal.SIGKILL)
        assert tokens + list(stream) == expected
    assert baton.metric("baton_request_retries_total") > retries
