"""In a rolling upgrade, the last release's routers and workers meet today's."""

import asyncio
import re

import pytest

from tests.support.completions import complete_all, prompt_of
from tests.support.oracle import assert_greedy
from transfer.rpc.credentials import Credentials
from workers.api.client import WorkerClient
from workers.api.request import Request, Sampling
from workers.engines.torch.kernels import library

PROMPTS = [prompt_of(length, "upgrade") for length in (9, 64, 131, 300)]


@pytest.fixture(params=["old prefill", "old decode"])
def pair(request, released, today):
    """The releases of the prefill and the decode worker."""
    return (released, today) if request.param == "old prefill" else (today, released)


def computed_by_decode(baton, model):
    """Checks the answers to `PROMPTS`."""
    for answer in complete_all(baton, PROMPTS, 8):
        assert_greedy(model, answer.prompt, answer.tokens, answer.logprobs)
    baton.wait_idle()
    return baton.metric("baton_prompt_tokens_total", role="decode")


@pytest.mark.parametrize(("transport", "router"), [("nixl", "released"), ("grpc", "today")])
def test_workers_of_two_releases_hand_over(request, deploy, model, pair, transport, router):
    baton = deploy(request.getfixturevalue(router), *pair, transport=transport)
    assert computed_by_decode(baton, model) == len(PROMPTS)
    assert baton.metric("baton_handoffs_total", outcome="committed") == len(PROMPTS)
    assert baton.metric("baton_transfer_bytes_total", plane="index_k", transport=transport) > 0


@pytest.mark.skipif(not library.load(), reason="needs the kernels")
def test_with_the_cpu_kernels_on_one_side_decode_computes_the_prompt(deploy, model, pair, today):
    baton = deploy(today, *pair, transport="grpc", kernels=True)
    assert computed_by_decode(baton, model) == sum(map(len, PROMPTS))
    assert baton.metric("baton_transfer_bytes_total") == 0


def test_a_released_worker_is_not_asked_for_what_it_would_ignore(deploy, released, today):
    baton = deploy(today, today, released, transport="grpc")
    fields = {"min_p": 0.5, "min_tokens": 2, "thinking_budget": 1, "prompt_logprobs": 0}
    for name, value in fields.items():
        reply = baton.http.post("/v1/completions", json={"prompt": "a", name: value})
        assert (reply.status_code, name in reply.text) == (503, True)


async def test_a_pair_that_differs_refuses_by_name_and_decode_computes_the_prompt(deploy, model, pair, today):
    baton = deploy(today, *pair, transport="grpc", prefill_settings={"index_dtype": "bfloat16"})
    assert computed_by_decode(baton, model) == sum(map(len, PROMPTS))

    # A router does not pair them, so make the decode worker try.
    (source, sink), log = baton.addresses, pair[1].log
    said, prompt, outputs = len(log.read_text()), prompt_of(100, "refused"), []
    client, ended = WorkerClient(sink, Credentials("token")), asyncio.Event()

    def hear(step):
        outputs.extend(step)
        if step[-1].finish:
            ended.set()

    request = Request("refused", prompt, 8, Sampling(temperature=0, logprobs=0))
    client.session(hear, lambda _: ended.set()).start(request, [source])
    await ended.wait()
    await client.close()
    assert len(outputs) == 8
    assert_greedy(model, prompt, [each.token for each in outputs], [each.logprob for each in outputs])
    assert re.search("index.* on the sink and .* on the source", log.read_text()[said:])
    assert baton.metric("baton_guard_trips_total", guard="handshake") == 1
    assert baton.metric("baton_transfer_bytes_total") == 0
