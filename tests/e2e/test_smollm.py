"""A real model, through the openai SDK."""

import pytest

from tests.support.cluster import serve
from tests.support.completions import complete, complete_all, prompt_of
from tests.support.oracle import assert_greedy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_chat_through_the_sdk():
    ask = {"model": MODEL, "temperature": 0, "max_tokens": 8}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(MODEL, served_model_name=None, dtype="float32", cache_tokens=1024) as baton:
        client = baton.openai()
        assert [model.id for model in client.models.list()] == [MODEL]
        reply = client.chat.completions.create(messages=messages, **ask)
        assert "Paris" in reply.choices[0].message.content
        assert baton.metric("baton_prompt_tokens_total", role="prefill") == reply.usage.prompt_tokens - 1
        assert baton.metric("baton_prompt_tokens_total", role="decode") == 1
        chunks = client.chat.completions.create(messages=messages, stream=True, **ask)
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == reply.choices[0].message.content
        answer = complete(baton, prompt_of(18, 0, vocabulary=40_000), 4)
        copied = complete(baton, prompt_of(12, 1, vocabulary=40_000) * 3, 16)
        assert baton.metric("baton_drafted_tokens_total", outcome="accepted") >= 8
        baton.wait_idle()
    for each in (answer, copied):
        assert_greedy(MODEL, each.prompt, each.tokens, each.logprobs)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("transport", ["nixl", "grpc"])
def test_answers_equal_those_of_transformers(transport):
    def prompts(lengths, seed):
        return [prompt_of(length, seed, vocabulary=40_000) for length in lengths]

    with serve(MODEL, dtype="float32", transport=transport, chunk_tokens=64, cache_tokens=1024) as baton:
        answers = [complete(baton, prompt, 8) for prompt in prompts([16, 17, 18, 64, 65, 66], "alone")]
        assert baton.metric("baton_prompt_tokens_total", role="decode") == len(answers)
        answers.append(complete(baton, answers[-1].prompt + prompts([20], "more")[0], 8))
        assert answers[-1].cached_tokens == 64
        answers += complete_all(baton, prompts(range(10, 42), "together"), 40)
        assert baton.metric("baton_preemptions_total") > 0
        baton.wait_idle()
    for answer in answers:
        assert_greedy(MODEL, answer.prompt, answer.tokens, answer.logprobs)
