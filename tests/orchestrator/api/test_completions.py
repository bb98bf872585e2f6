import pytest
from openai.types import Completion

from tests.support.api import events
from tests.support.scripted import EOS, MODEL, Cut
from workers.api.request import Sampling


def complete(http, **body):
    response = http.post("/v1/completions", json={"prompt": "Once", **body})
    assert response.status_code == 200, response.text
    return response


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_sdk_reads_text_and_usage(openai_sdk, backend):
    backend.say(" upon a time")
    backend.cached_tokens = 2
    reply = openai_sdk.completions.create(model=MODEL, prompt=[5, 6, 7])
    Completion.model_validate(reply.to_dict())
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" upon a time", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 4, 7)
    assert reply.usage.prompt_tokens_details.cached_tokens == 2
    assert reply._request_id == reply.id
    assert backend.requests[0].prompt == [5, 6, 7]
    assert backend.requests[0].max_tokens == 16


def test_a_stream_carries_each_token_id_and_ends_with_usage(http, backend):
    backend.say("a 🎲𓀀 b")
    response = complete(http, stream=True, return_token_ids=True, stream_options={"include_usage": True})
    *chunks, last = events(response)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["token_ids"] for choice in choices] == [[t] for t in [*backend.encode("a 🎲𓀀 b"), EOS]]
    assert "".join(choice["text"] for choice in choices) == "a 🎲𓀀 b"
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], len(choices))
    assert response.text.endswith("data: [DONE]\n\n")


def test_ignore_eos_runs_to_the_limit(http, backend):
    backend.say(["a", EOS, "b"])
    [choice] = complete(http, ignore_eos=True, max_tokens=5, return_token_ids=True).json()["choices"]
    assert (choice["text"], choice["finish_reason"], len(choice["token_ids"])) == ("ab", "length", 5)


def test_half_a_character_at_the_limit_is_shown_as_broken(http, backend):
    backend.say("a𓀀")
    assert complete(http, max_tokens=2).json()["choices"][0]["text"] == "a\N{REPLACEMENT CHARACTER}"


def test_outputs_that_end_without_a_finish_are_an_error(http, backend):
    backend.say(["half an", Cut()])
    response = http.post("/v1/completions", json={"prompt": "Once"})
    assert (response.status_code, "cut off" in response.text) == (500, True)


def test_a_stop_token_has_no_text(http, backend):
    backend.say("one two three")
    assert complete(http, stop_token_ids=backend.encode(" two")).json()["choices"][0]["text"] == "one"


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_has_n_choices_for_each_prompt(http, backend, stream):
    backend.answer = lambda prompt: f"after {prompt}"
    response = complete(http, prompt=["one", "two"], n=2, stream=stream)
    texts = [""] * 4
    for chunk in events(response) if stream else [response.json()]:
        for choice in chunk["choices"]:
            texts[choice["index"]] += choice["text"]
    assert texts == ["after one", "after one", "after two", "after two"]
    assert len({request.id for request in backend.requests}) == 4
    assert stream or response.json()["usage"]["prompt_tokens"] == 2


def test_each_choice_has_its_own_seed_and_a_given_seed_repeats(http, backend):
    for body in [
        {"n": 2},
        {"n": 2},
        {"n": 2, "seed": 7},
        {"n": 2, "seed": 7},
        {"seed": -1},
        {"seed": 10**30},
    ]:
        complete(http, **body)
    seeds = [request.sampling.seed for request in backend.requests]
    assert len(set(seeds[:6])) == 6
    assert seeds[4:6] == seeds[6:8]
    assert seeds[4] == 7
    assert all(0 <= seed < 2**64 for seed in seeds)
    assert [request.sampling.unseeded for request in backend.requests] == [True] * 4 + [False] * 6


def test_sampling_reaches_the_worker(http, backend):
    fields = {"temperature": 0.5, "top_k": 4, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    fields |= {"repetition_penalty": 1.1, "seed": 3, "logprobs": 2}
    complete(http, **fields, logit_bias={"12": -100}, priority=-2, cache_salt="a")
    complete(http, top_p=0, top_k=-1, cache_salt="b")
    first, second = backend.requests
    assert first.sampling == Sampling(**fields, logit_bias={12: -100})
    assert (first.priority, second.sampling.top_k, second.sampling.top_p) == (-2, 1, 1)
    assert len({first.salt, second.salt, b""}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_ends_the_stream(http, backend, stream):
    backend.say("one two three four five six")
    response = complete(http, stop=["wo thr", "", "never"], stream=stream)
    choices = [chunk["choices"][0] for chunk in (events(response) if stream else [response.json()])]
    assert ("".join(c["text"] for c in choices), choices[-1]["finish_reason"]) == ("one t", "stop")
    assert backend.streams[0].closed


def test_text_that_only_began_a_stop_string_is_kept(http, backend):
    backend.say("one two three")
    assert complete(http, stop=" two!", max_tokens=2).json()["choices"][0]["text"] == "one two"


def test_logprobs_are_the_same_streamed_and_whole(http, backend):
    backend.answer = lambda _: "one two"
    whole = complete(http, logprobs=2).json()["choices"][0]["logprobs"]
    assert whole["tokens"] == ["one", " two", "<｜end▁of▁sentence｜>"]
    assert (whole["token_logprobs"], whole["text_offset"]) == ([-0.25, -0.5, -0.75], [0, 3, 7])
    assert [len(best) for best in whole["top_logprobs"]] == [2, 2, 2]
    chunks = [chunk["choices"][0]["logprobs"] for chunk in events(complete(http, logprobs=2, stream=True))]
    assert {key: [value for chunk in chunks for value in chunk[key]] for key in whole} == whole


def test_markers_in_a_raw_prompt_are_meant(http, backend):
    complete(http, prompt="<｜begin▁of▁sentence｜>Hi")
    assert backend.requests[0].prompt[0] == 0


def test_a_session_is_named_by_a_header_or_else_by_the_cache_key(http, backend):
    body = {"prompt": "a", "prompt_cache_key": "key"}
    for headers in ({}, {"X-Session-Affinity": "header"}):
        http.post("/v1/completions", json=body, headers=headers).raise_for_status()
    assert [request.session for request in backend.requests] == ["key", "header"]
