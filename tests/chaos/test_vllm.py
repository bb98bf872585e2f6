"""Kills and cancel storms with vLLM as the engine."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.pool import pool
from tests.chaos.wrong_weights import change_weights_in
from tests.support.completions import complete, complete_all, prompt_of, streaming, unanswered
from tests.support.vllm_workers import OPTIONS, needs_vllm, write_hybrid
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.timeout(1800), needs_vllm]

ENGINE = {"engine": "vllm", "vllm_options": OPTIONS, "deterministic": None, "cache_tokens": None}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pool(
        write_hybrid(tmp_path_factory.mktemp("hybrid")), 1, 2, transport="auto", hasty=False, **ENGINE
    ) as made:
        yield made


def blocks(made):
    return {row["id"]: row["pages"]["free"] + row["pages"]["cached"] for row in made.workers()}


def assert_alike(answer, expected):
    """vLLM's sums depend on the batch, so its logprobs are close and not equal."""
    assert answer.tokens == expected.tokens
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.full
def test_probes_are_not_counted_and_find_changed_weights(tmp_path):
    with pool(write_hybrid(tmp_path), 1, 1, transport="auto", hasty=False, probe_seconds=1, **ENGINE) as made:
        wait_for(lambda: made.metric("baton_probes_total", check="handoff", outcome="same"), "a handoff")
        for name in ("prompt_tokens", "generated_tokens", "handoffs", "transfer_bytes"):
            assert made.metric(f"baton_{name}_total") == 0
        for role in ("prefill", "decode"):
            change_weights_in(made, role)


@pytest.mark.full
def test_cancel_storms_lose_no_block_and_change_no_answer(made):
    prompts = [prompt_of(40 + 23 * number, "storm") for number in range(8)]
    expected = [complete(made, prompt, 12, cache_salt="quiet") for prompt in prompts]
    made.wait_idle()
    before, chosen = blocks(made), random.Random(0)

    def hang_up(prompt, seconds):
        with unanswered(made, prompt, 500, stream=True):
            time.sleep(seconds)

    with ThreadPoolExecutor(32) as threads:
        for storm in range(3):
            cancelled = [prompt_of(chosen.randrange(40, 400), (storm, number)) for number in range(64)]
            hang_ups = threads.map(hang_up, cancelled, [chosen.random() ** 2 for _ in cancelled])
            for pair in zip(complete_all(made, prompts, 12, cache_salt=str(storm)), expected, strict=True):
                assert_alike(*pair)
            list(hang_ups)
    made.wait_idle()
    assert blocks(made) == before
    assert made.metric("baton_handoffs_total", outcome="cancelled")


def test_streams_outlive_a_killed_decode_worker(made):
    asked = [(prompt_of(70, seed), {"temperature": seed % 2, "seed": seed}) for seed in range(4)]
    expected = [complete(made, prompt, 200, **sampling).tokens for prompt, sampling in asked]
    victim, _ = made.serving("decode")
    victim.arm("trap", "sink.decoding", "SIGKILL", 20)
    with contextlib.ExitStack() as open_streams, ThreadPoolExecutor(len(asked)) as threads:
        streams = threads.map(lambda a: open_streams.enter_context(streaming(made, a[0], 200, **a[1])), asked)
        assert [list(stream) for stream in streams] == expected
    assert victim.doomed
    assert made.metric("baton_request_retries_total")
    made.wait_idle()
