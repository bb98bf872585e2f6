"""A tiny Llama through real Ray actors, over each transport, against transformers."""

import contextlib
import os
import re
import signal
import time

import pytest

from tests.support.cluster import serve, wait_for
from tests.support.completions import complete, complete_all, prompt_of, streaming, unanswered
from tests.support.oracle import assert_greedy
from tests.support.tiny_llama import write_tiny_llama

PAGE, CHUNK, CACHE = 8, 32, 2048


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=["nixl", "grpc"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def running(model, transport):
    sizes = {"page_tokens": PAGE, "chunk_tokens": CHUNK, "cache_tokens": CACHE}
    with serve(model, dtype="float32", handoff="always", transport=transport, **sizes) as baton:
        yield baton


@pytest.fixture
def baton(running):
    yield running
    running.wait_idle()


def computed(baton, role):
    return baton.metric("baton_prompt_tokens_total", role=role)


@contextlib.contextmanager
def handed_off(baton, transport, prompts):
    """Within the block, prefill computes these cold prompts, and decode only the last token of each."""

    def counts():
        moved = baton.metric("baton_transfer_bytes_total", plane="kv", transport=transport)
        return computed(baton, "prefill"), computed(baton, "decode"), moved

    before = counts()
    yield
    prefill, decode, moved = (now - then for now, then in zip(counts(), before, strict=True))
    assert (prefill, decode) == (sum(map(len, prompts)) - len(prompts), len(prompts))
    assert moved >= prefill * 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, width, bytes


def check(model, answers):
    for answer in answers:
        assert_greedy(model, answer.prompt, answer.tokens, answer.logprobs)


def test_alone_on_both_sides_of_page_and_chunk_boundaries(baton, model, transport):
    # Prefill takes all but the last token, so each boundary shows at two lengths.
    lengths = [1, 2, *(edge + step for edge in (PAGE, CHUNK, 3 * CHUNK) for step in (-1, 0, 1, 2))]
    prompts = [prompt_of(length, "alone") for length in lengths]
    with handed_off(baton, transport, prompts):
        answers = [complete(baton, prompt, PAGE + 2) for prompt in prompts]
    check(model, answers)


def test_32_at_once(baton, model, transport):
    prompts = [prompt_of(PAGE + 1 + 2 * i, "together") for i in range(32)]
    with handed_off(baton, transport, prompts):
        answers = complete_all(baton, prompts, 12)
    check(model, answers)


def test_after_preemption(baton, model):
    before = baton.metric("baton_preemptions_total")
    answers = complete_all(baton, [prompt_of(40 + i, "crowd") for i in range(16)], 160)
    assert baton.metric("baton_preemptions_total") > before
    check(model, answers)


def test_after_a_prefix_hit(baton, model):
    shared = prompt_of(10 * PAGE, "shared")
    first = complete(baton, shared + prompt_of(11, "first"), 6)
    before = computed(baton, "prefill") + computed(baton, "decode")
    second = complete(baton, shared + prompt_of(11, "second"), 6)
    assert (first.cached_tokens, second.cached_tokens) == (0, len(shared))
    assert computed(baton, "prefill") + computed(baton, "decode") - before == 11
    check(model, [first, second])


@contextlib.contextmanager
def stopped(baton, role):
    (worker,) = baton.workers(role)
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker["pid"], signal.SIGCONT)


def pages(baton, role, state):
    return sum(worker["pages"][state] for worker in baton.workers(role))


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_during_the_handoff_ends_the_work(baton, stream):
    """Prefill is computing, pinned pages are on offer, and decode is filling its own."""
    for attempt in range(5):  # The handoff may win the race with the hang-up.
        before = computed(baton, "prefill")
        with unanswered(baton, prompt_of(CACHE - 100, (stream, attempt)), 50, stream=stream):
            wait_for(lambda: computed(baton, "prefill") > before, "the first chunk", period=0)  # noqa: B023
        baton.wait_idle()
        if computed(baton, "prefill") - before < CACHE - 101:
            return
    pytest.fail("prefill always went on to the end of the prompt")


def outcome(baton, length):
    """How the decode worker says that it ended the one request with a prompt of this length."""
    line = re.compile(rf"decode from {length} tokens: (\w+)")
    return wait_for(lambda: line.search(baton.log()), f"the end of the request of {length} tokens")[1]


@pytest.mark.parametrize(("role", "length"), [("decode", 111), ("prefill", 112)])
def test_a_hang_up_before_a_worker_has_begun(baton, role, length):
    before = baton.metric("baton_generated_tokens_total")
    with stopped(baton, role), unanswered(baton, prompt_of(length, role), 1500, stream=True):
        time.sleep(0.5)  # For the request to get as far as the stopped worker; /status would wait for it.
    assert outcome(baton, length) == "cancelled"
    baton.wait_idle()
    assert baton.metric("baton_generated_tokens_total") - before < 1500


def test_a_hang_up_while_decoding(baton):
    before = baton.metric("baton_generated_tokens_total")
    with streaming(baton, prompt_of(113, "decoding"), 1900) as tokens:
        next(tokens)
        assert pages(baton, "decode", "live") > 0
    assert outcome(baton, 113) == "cancelled"
    baton.wait_idle()
    assert baton.metric("baton_generated_tokens_total") - before < 1900


def test_a_hang_up_while_waiting_for_pages(baton, model):
    with streaming(baton, prompt_of(1200, "holder"), 800) as tokens:
        next(tokens)
        with unanswered(baton, prompt_of(1201, "waiter"), 800):
            wait_for(lambda: baton.workers("decode")[0]["waiting"], "a request that waits", period=0)
        assert outcome(baton, 1201) == "cancelled"
    baton.wait_idle()
    check(model, [complete(baton, prompt_of(1201, "waiter"), 4)])
