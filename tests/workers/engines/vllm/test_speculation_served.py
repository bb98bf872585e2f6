"""`baton serve` with a drafter: a step's several tokens reach the client as they would one by one."""

import json

import pytest

from tests.support.cluster import serve
from tests.support.completions import body_of, complete, prompt_of, streaming
from tests.support.tiny_drafters import write_drafters
from tests.support.vllm_workers import OPTIONS, needs_vllm

pytestmark = [needs_vllm, pytest.mark.full, pytest.mark.timeout(900)]

COUNT = 32


def test_streams_and_stop_strings_are_those_without_drafts(tmp_path):
    model, drafters = write_drafters(tmp_path)
    options = json.dumps(OPTIONS | {"speculative_config": drafters["eagle"]})
    prompt = prompt_of(50, "served", vocabulary=40)
    with serve(model, engine="vllm", dtype="float32", threads=1, vllm_options=options) as baton:

        def choice(**more):
            reply = baton.http.post("/v1/completions", json=body_of(baton, prompt, COUNT, **more))
            return reply.raise_for_status().json()["choices"][0]

        # On a CPU's runner, a request with a bias gets no drafts.
        plain = choice(logit_bias={"5": 1e-9})
        assert baton.metric("baton_drafted_tokens_total") == 0
        answer = complete(baton, prompt, COUNT)
        assert answer.tokens == plain["token_ids"]
        assert answer.logprobs == pytest.approx(plain["logprobs"]["token_logprobs"], abs=1e-3)
        with streaming(baton, prompt, COUNT) as tokens:
            assert list(tokens) == answer.tokens
        text = plain["text"]
        stops = [character for character in dict.fromkeys(text) if character.isascii()]
        assert len(stops) > 3
        for stop in stops:
            stopped = choice(stop=stop)
            assert (stopped["text"], stopped["finish_reason"]) == (text[: text.index(stop)], "stop")
        baton.wait_idle()
        assert baton.metric("baton_drafted_tokens_total", outcome="accepted", role="decode") > COUNT
        assert baton.metric("baton_drafted_tokens_total", outcome="rejected", role="decode")
        assert baton.metric("baton_handoffs_total", outcome="committed")
