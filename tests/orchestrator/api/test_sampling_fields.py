"""The fields that scripts send, from HTTP through a handoff to a tiny V4."""

import json

import pytest
import pytest_asyncio
from tokenizers import Tokenizer

from tests.support.api import CHAT_TOOLS, HI, events
from tests.support.oracle import distributions
from tests.support.pools import metric
from tests.support.stack import stack
from workers.checkpoint.tiny_model import write_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

COMPLETIONS, CHAT, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
EOS = "<｜end▁of▁sentence｜>"
TIDES = "Spring tides follow the full moon"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def baton(tmp_path_factory):
    model = write_tiny_model("v4", tmp_path_factory.mktemp("v4"))
    async with stack(model, dtype="float32") as baton:
        baton.model, baton.tokenizer = model, Tokenizer.from_file(str(model / "tokenizer.json"))
        yield baton


async def post(baton, path, bias=None, **body):
    """`bias` names tokens by their text."""
    biases = {baton.tokenizer.token_to_id(text): value for text, value in (bias or {}).items()}
    reply = await baton.http.post(path, json={"temperature": 0, "logit_bias": biases, **body})
    assert reply.status_code == 200, reply.text
    return events(reply) if body.get("stream") else reply.json()


async def choice(baton, bias=None, **body):
    return (await post(baton, COMPLETIONS, bias, **body))["choices"][0]


async def test_the_largest_min_p_is_greedy(baton):
    async def tokens(**sampling):
        body = {"prompt": "The wind", "max_tokens": 8, "seed": 0, "return_token_ids": True}
        return (await choice(baton, **body, **sampling))["token_ids"]

    assert await tokens(temperature=1, min_p=1.0) == await tokens() != await tokens(temperature=1)


@pytest.mark.parametrize(
    ("path", "body", "count"),
    [
        (COMPLETIONS, {"prompt": "The tide", "min_tokens": 12}, 13),
        (CHAT, {"messages": HI, "min_new_tokens": 3, "thinking": {"type": "disabled"}}, 4),
        (CHAT, {"messages": HI, "min_tokens": 14, "ignore_eos": True}, 14),
    ],
)
async def test_min_tokens_puts_the_end_off(baton, path, body, count):
    reply = await post(baton, path, {EOS: 100}, max_tokens=14, **body)
    assert reply["usage"]["completion_tokens"] == count


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "zz"}, ""),
        ({"stop": "zz", "include_stop_str_in_output": True}, "zz"),
        ({"stop": ["zz", "zzy"], "min_tokens": 4, "no_stop_trim": True}, "zzzzz"),
        ({"stop": ["zz", "zzy"], "min_tokens": 4}, "zzz"),
    ],
)
async def test_a_stop_string_counts_after_min_tokens_and_may_be_kept(baton, fields, text):
    whole = await choice(baton, {"z": 100}, prompt="a", **fields)
    assert (whole["text"], whole["finish_reason"]) == (text, "stop")
    chunks = await post(baton, COMPLETIONS, {"z": 100}, prompt="a", stream=True, **fields)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


async def test_a_kept_stop_token_shows_unless_it_is_special(baton):
    body = {"prompt": "a", "include_stop_str_in_output": True}
    stop = [baton.tokenizer.token_to_id("z")]
    assert (await choice(baton, {"z": 100}, stop_token_ids=stop, **body))["text"] == "z"
    assert (await choice(baton, {EOS: 100}, **body))["text"] == ""


@pytest.mark.parametrize("budget", [6, pytest.param(1024, marks=pytest.mark.full)])
async def test_messages_answers_once_its_budget_is_spent(baton, budget):
    thinking = {"type": "enabled", "budget_tokens": budget}
    reply = await post(baton, MESSAGES, {"z": 100}, messages=HI, thinking=thinking, max_tokens=budget + 4)
    thought, answer = reply["content"]
    assert (thought["thinking"], answer["text"]) == ("z" * budget, "zzz")


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"thinking_token_budget": 0}, ""),
        ({"thinking_token_budget": -1}, "zzzz"),
        ({"thinking_budget": 2, "tools": CHAT_TOOLS}, "zz"),
        ({"thinking_budget_tokens": 2, "reasoning_budget_tokens": 1}, "z"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, "zz"),
        ({"reasoning": {"max_tokens": 2}}, "zz"),
        ({"thinking_token_budget": 2**40}, "zzzz"),
    ],
)
async def test_every_spelling_of_the_budget_holds_in_chat(baton, fields, thought):
    reply = await post(baton, CHAT, {"z": 100}, messages=HI, max_tokens=4, **fields)
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (thought, "z" * (3 - len(thought)))


@pytest.mark.parametrize(("prompt", "text"), [("a<think>b", "z</think>z"), ("<think>a</think>", "zzz")])
async def test_a_raw_prompt_has_a_budget_if_it_ends_in_reasoning(baton, prompt, text):
    assert (await choice(baton, {"z": 100}, prompt=prompt, max_tokens=3, thinking_budget=1))["text"] == text


async def test_echo_scores_the_prompt_as_transformers_does_whatever_is_cached(baton):
    body = {"prompt": TIDES, "max_tokens": 1, "logprobs": 1, "return_token_ids": True}
    first = await choice(baton, echo=True, **body)
    plain = await choice(baton, **body)
    assert metric(baton.decode, "baton_handoffs_total", outcome="committed")
    assert await choice(baton, echo=True, **body) == first

    start, *rest = tokens = first["prompt_token_ids"] + first["token_ids"]
    expected, found = distributions(baton.model, [start], rest), first["logprobs"]
    assert first["text"] == TIDES + plain["text"]
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert found["token_logprobs"][1:] == pytest.approx(expected[range(len(rest)), rest].tolist(), abs=1e-3)
    best = [max(row.values()) for row in found["top_logprobs"][1:]]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)
    assert found["token_logprobs"][-1:] == plain["logprobs"]["token_logprobs"]

    only = await post(baton, COMPLETIONS, prompt=[tokens[:-1]], echo=True, logprobs=1, max_tokens=0)
    (scored,) = only["choices"]
    assert (scored["finish_reason"], only["usage"]["completion_tokens"]) == ("length", 0)
    assert scored["text"].endswith(TIDES)
    assert scored["logprobs"]["top_logprobs"] == found["top_logprobs"][:-1]


async def test_an_echos_offsets_point_at_its_tokens(baton):
    found = await choice(baton, {"z": 100}, prompt="é <think>🎲 ok", echo=True, logprobs=0, max_tokens=2)
    pairs = list(zip(found["logprobs"]["tokens"], found["logprobs"]["text_offset"], strict=True))
    assert found["text"] == "é <think>🎲 okzz"
    assert {offset for token, offset in pairs if token.startswith("bytes:")} == {0, 9}
    whole = [(token, offset) for token, offset in pairs if not token.startswith(("bytes:", "<｜begin"))]
    assert len(whole) > 4 and all(found["text"].startswith(*pair) for pair in whole)


@pytest.mark.parametrize("more", [{"logprobs": 2}, {}, {"logprobs": 0, "max_tokens": 0}])
async def test_a_stream_echoes_what_a_whole_reply_does(baton, more):
    body = {"prompt": ["Neap tide", "x"], "echo": True, "n": 2, "seed": 1, "temperature": 1, "max_tokens": 2}
    whole = await post(baton, COMPLETIONS, **body | more)
    chunks = [each["choices"][0] for each in await post(baton, COMPLETIONS, stream=True, **body | more)]
    for expected in whole["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == expected["index"]]
        assert own[0]["text"] == body["prompt"][expected["index"] // 2]
        assert "".join(chunk["text"] for chunk in own) == expected["text"]
        assert own[-1]["finish_reason"] == expected["finish_reason"]
        for key, column in (expected["logprobs"] or {}).items():
            assert [value for chunk in own for value in chunk["logprobs"][key]] == column


async def test_a_prompt_is_scored_once_for_all_of_its_choices(baton):
    def computed():
        return sum(metric(each, "baton_prompt_tokens_total") for each in (baton.prefill, baton.decode))

    body = {"prompt": [*range(5, 135)], "max_tokens": 1}
    await post(baton, COMPLETIONS, **body)
    before = computed()
    await post(baton, COMPLETIONS, echo=True, logprobs=0, n=3, **body)
    assert 130 < computed() - before < 2 * 130


async def test_prompt_logprobs_have_vllms_shape(baton):
    chat = await post(baton, CHAT, messages=HI, max_tokens=1, prompt_logprobs=2, return_token_ids=True)
    start, *rest = prompt = chat["choices"][0]["prompt_token_ids"]
    first, *rows = chat["prompt_logprobs"]
    assert first is None
    for token, row, expected in zip(rest, rows, distributions(baton.model, [start], rest), strict=True):
        assert list(row) == list(dict.fromkeys(map(str, [token, *expected.topk(2).indices.tolist()])))
        for id, entry in row.items():
            assert entry["logprob"] == pytest.approx(expected[int(id)].item(), abs=1e-3)
            assert entry["rank"] == pytest.approx((expected >= expected[int(id)]).sum().item(), rel=0.02)
    raw = await choice(baton, prompt=prompt, max_tokens=1, prompt_logprobs=2, echo=True, logprobs=5)
    assert raw["prompt_logprobs"] == chat["prompt_logprobs"]


async def test_detokenize_undoes_tokenize(baton):
    sent = {"prompt": f"é 🎲<think>{EOS}", "add_special_tokens": False}
    tokens = (await post(baton, "/tokenize", **sent))["tokens"]
    assert await post(baton, "/detokenize", tokens=tokens) == {"prompt": sent["prompt"]}
    assert await post(baton, "/detokenize", tokens=tokens, skip_special_tokens=True) == {
        "prompt": "é 🎲<think>"
    }
    assert await post(baton, "/detokenize", tokens=[]) == {"prompt": ""}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {"min_p": 1.1}, "min_p"),
        (COMPLETIONS, {"min_tokens": 17}, "min_tokens"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt_logprobs": -1}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": [5] * 400, "echo": True, "logprobs": 20, "n": 128}, "echo"),
        (MESSAGES, {"prompt_logprobs": 1}, "prompt_logprobs"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
async def test_a_bad_value_is_refused_by_name(baton, path, body, param):
    reply = await baton.http.post(path, json={"prompt": "a", "messages": HI} | body)
    assert reply.status_code == 400
    assert f"`{param}`" in json.loads(reply.text)["error"]["message"]
