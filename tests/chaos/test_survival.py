"""What a deployment survives, one fault at a time."""

import asyncio
import contextlib
import itertools
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos import islands
from tests.chaos.pool import pool
from tests.chaos.workload import Crowd, session
from tests.support.completions import body_of, complete, prompt_of, streaming, unanswered
from tests.support.waiting import wait_for

POISON = 2
"""The padding token, which `prompt_of` never draws."""
NO_POISON = {"logit_bias": {POISON: -100}}
LOSSES = "dies", "stops", "hangs", "is cut off"


def losses(*short):
    """The others wait out time-outs, and are left to the full suite."""
    cases = [pytest.param(how, marks=() if how in short else pytest.mark.full) for how in LOSSES]
    return pytest.mark.parametrize("how", cases)


@contextlib.contextmanager
def pool_to_lose_from(model, how, prefill, decode):
    if how == "is cut off" and not islands.possible():
        pytest.skip("needs root and iproute2")
    islanders = range(2) if how == "is cut off" else ()
    with pool(model, prefill, decode, islanders=islanders) as made:
        yield made
        for node in made.serving():
            if node.island:
                node.island.join()
        made.heal()
        assert any("one step has taken" in reason for reason in made.restarts) == (how == "hangs")


def lose(node, how):
    """Strike a worker that has been held at a step, and let it go on."""
    if how == "dies":
        node.kill()
    elif how == "stops":
        node.tell("stop")
    elif how == "hangs":
        node.tell("hang", 3)
    else:
        node.island.cut_off()
    node.tell("go_on")


def held(made, role, steps):
    """Hold the role's workers after so many steps. The result waits for the first, and frees the others."""
    for node in made.serving(role):
        node.arm("hold", steps)

    def first():
        victim = wait_for(lambda: next((n for n in made.serving(role) if "held" in n.struck), None), "a step")
        for node in made.serving(role):
            if node is not victim:
                node.arm("go_on")
        return victim

    return first


def bits(answer):
    return answer.tokens, answer.logprobs


@losses("dies")
@pytest.mark.parametrize("sources", [2, 1], ids=["another takes over", "decode computes"])
def test_a_prefill_worker_is_lost_in_mid_prompt(model, how, sources):
    prompt = prompt_of(900, 0)
    with pool_to_lose_from(model, how, sources, 1) as made, ThreadPoolExecutor(1) as thread:
        expected = complete(made, prompt, 4, cache_salt="quiet")
        before = made.metric("baton_prompt_tokens_total", role="decode")
        victim = held(made, "prefill", 1)
        answer = thread.submit(complete, made, prompt, 4)
        lose(victim(), how)
        assert bits(answer.result()) == bits(expected)
        assert made.metric("baton_prompt_tokens_total", role="decode") - before == {2: 1, 1: 900}[sources]


@losses("dies", "hangs")
def test_a_decode_worker_is_lost_in_mid_call_under_a_grammar_and_a_seed(model, scripts, how):
    turn = scripts[0][0]
    crowd, seen = Crowd("", scripts), []

    async def follow(url):
        async with session(url) as http:
            await crowd.check(http, turn, lambda answer: seen.append([dict(call) for call in answer.calls]))

    with pool_to_lose_from(model, how, 1, 2) as made, ThreadPoolExecutor(1) as thread:
        # The last tokens close the parameter, the call and the block.
        victim = held(made, "decode", len(turn.expected.tokens) - 7)
        asked = thread.submit(asyncio.run, follow(made.url))
        victim = victim()
        (call,) = wait_for(lambda: seen and seen[-1], "the call to begin")
        assert call != turn.expected.calls[0]
        lose(victim, how)
        asked.result()
        crowd.assert_all_right()
        assert made.metric("baton_request_retries_total") >= 1


def test_a_worker_that_keeps_failing_digests_is_restarted(model):
    with pool(model, 1, 1, hasty=False) as made:
        (faulty,) = made.serving("prefill")
        prompt = prompt_of(50, 0)
        expected = complete(made, prompt, 2)
        faulty.arm("rot")
        for salt in "abc":
            assert bits(complete(made, prompt, 2, cache_salt=salt)) == bits(expected)
        wait_for(lambda: made.restarts, "a restart")
        made.heal()
        (reason,) = made.restarts
        assert faulty.id in reason
        assert "damaged" in reason


@pytest.mark.parametrize(
    "fatal", [True, pytest.param(False, marks=pytest.mark.full)], ids=["kills its worker", "fails its step"]
)
def test_a_poisonous_request_fails_alone(model, fatal):
    prompts = [prompt_of(20, seed) for seed in range(6)]
    with pool(model, 1, 3, standing=[("poison", POISON, fatal)], hasty=False) as made:
        with ThreadPoolExecutor(len(prompts)) as threads:

            def ask_all():
                return [threads.submit(complete, made, prompt, 30, **NO_POISON) for prompt in prompts]

            expected = [bits(answer.result()) for answer in ask_all()]
            bystanders = ask_all()
            reply = made.http.post("/v1/completions", json=body_of(made, [5, POISON, 6], 2))
            assert [bits(answer.result()) for answer in bystanders] == expected
        assert reply.status_code == 500
        assert "failed 3 times" in reply.json()["error"]["message"]
        assert made.struck["poisoned"] <= 5
        made.heal()


@pytest.mark.full
def test_a_read_that_never_ends_blocks_nothing_and_its_worker_is_replaced(model):
    lost, large, small = (prompt_of(length, 0) for length in (400, 800, 30))
    with pool(model, 1, 1, cache_tokens=1024) as made, ThreadPoolExecutor(1) as thread:
        expected = [bits(complete(made, prompt, 2, cache_salt="quiet")) for prompt in (lost, large, small)]
        (sink,) = made.serving("decode")
        sink.arm("lose_read", "index_k")
        assert bits(complete(made, lost, 2)) == expected[0]
        assert made.workers("decode")[0]["pages"]["quarantined"]
        oversized = thread.submit(
            made.http.post, "/v1/completions", json=body_of(made, large, 2, priority=-1)
        )
        wait_for(lambda: oversized.done() or any(w["waiting"] for w in made.workers()), "the large prompt")
        assert bits(complete(made, small, 2)) == expected[2]
        # It is refused, unless the replacement comes before its last attempt.
        assert (reply := oversized.result()).is_success or "quarantine" in reply.json()["error"]["message"]
        (reason,) = wait_for(lambda: made.restarts, "a restart")
        assert sink.id in reason
        assert "quarantine" in reason
        made.heal()
        assert bits(complete(made, large, 2)) == expected[1]


@pytest.mark.parametrize("role", ["prefill", pytest.param("decode", marks=pytest.mark.full)])
def test_a_worker_whose_engine_crashes_is_replaced(model, role):
    prompt = prompt_of(900, 0)
    with pool(model, 1, 1, hasty=False) as made:
        expected = complete(made, prompt, 4, cache_salt="quiet")
        made.serving(role)[0].arm("crash_engine")
        assert bits(complete(made, prompt, 4)) == bits(expected)
        (reason,) = wait_for(lambda: made.restarts, "a restart")
        assert "its engine failed" in reason
        # The sink heard it from the source, not from the end of the source's process.
        assert bool(re.search("the handoff from .* made to crash", made.log())) == (role == "prefill")
        made.heal()


def test_a_dead_routers_requests_are_freed(model):
    with pool(model, 1, 1, hasty=False) as made, contextlib.ExitStack() as requests:
        next(requests.enter_context(streaming(made, prompt_of(50, 0), 4000)))
        victim = held(made, "prefill", 1)
        requests.enter_context(unanswered(made, prompt_of(900, 0), 3000))
        source = victim()
        assert made.workers("prefill")[0]["pages"]["pinned"]
        made.router.kill()
        made.wait_whole()
        source.tell("go_on")
        made.wait_idle()
        assert made.metric("baton_generated_tokens_total") < 4000


def admitted(made):
    status = made.http.get("/status").json()
    return sum(status["queued"].values()) + sum(row["running"] + row["waiting"] for row in status["workers"])


def test_overload_is_queued_to_a_limit_and_then_refused(model):
    with pool(model, 0, 1, max_requests=4, max_sequences=1, hasty=False) as made:
        with ThreadPoolExecutor(4) as threads:
            victim = held(made, "decode", 0)
            queued = [threads.submit(complete, made, prompt_of(9, 0), 2) for _ in range(4)]
            wait_for(lambda: admitted(made) == 4, "a full queue")
            refusal = made.http.post("/v1/completions", json=body_of(made, [5], 2))
            victim().tell("go_on")
            assert len({tuple(answer.result().tokens) for answer in queued}) == 1
        assert (refusal.status_code, "retry-after" in refusal.headers) == (429, True)
        complete(made, prompt_of(9, 1), 2)


@pytest.mark.full
def test_a_client_that_stops_reading_holds_bounded_memory_and_loses_nothing(model):
    count = 3000
    with pool(model, 0, 1, hasty=False) as made, socket.socket() as client:
        # Small segments and long chunks, or the kernel's buffers would take the whole answer.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        client.connect(("127.0.0.1", int(made.url.rpartition(":")[2])))
        body = json.dumps(body_of(made, prompt_of(9, 0), count, stream=True, logprobs=20))
        head = (
            f"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        client.sendall(f"{head}\r\nHost: 127.0.0.1\r\n\r\n{body}".encode())
        wait_for(lambda: made.workers()[0]["running"], "the stream to begin")
        wait_for(lambda: not made.workers()[0]["running"], "the stream to leave its worker", 500, 0.5)
        made.wait_idle()
        paused_at = made.metric("baton_generated_tokens_total")
        assert paused_at < count - 100
        lines = (line for line in client.makefile("rb") if line.startswith(b"data: {"))
        chunks = (json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines)
        tokens = [chunk["token_ids"][0] for chunk in itertools.islice(chunks, int(paused_at) + 20)]
        assert complete(made, prompt_of(9, 0) + tokens[:-60], 60).tokens == tokens[-60:]
