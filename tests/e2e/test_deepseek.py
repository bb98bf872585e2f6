"""Tiny DeepSeek models through two prefill and two decode actors, 64 requests at once."""

import contextlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import pytest
import torch
from tokenizers import Tokenizer

from tests.support.cluster import serve
from tests.support.completions import complete_all, prompt_of
from tests.support.deepseek import VARIANTS, boundary_lengths, read_config, write_variant
from tests.support.oracle import assert_greedy
from workers.engines.torch.models import model_class
from workers.engines.torch.options import ModelOptions

AT_ONCE, PAGE, CHUNK = 64, 16, 64
# A random model never ends a free string, so every value is bounded.
SCHEMAS = {
    "tide": {"harbour": {"enum": ["Oban", "Kiel"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "note": {"text": {"type": "string", "maxLength": 6}},
    "mark": {"flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
SCHEMAS = {
    name: {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for name, fields in SCHEMAS.items()
}


@contextlib.contextmanager
def pools(folder, transport):
    sizes = {"page_tokens": PAGE, "chunk_tokens": CHUNK, "cache_tokens": 65536}
    with serve(folder, prefill=2, decode=2, dtype="float32", transport=transport, **sizes) as baton:
        yield baton


def check_against_transformers(baton, folder, transport):
    lengths = boundary_lengths(folder, page_tokens=PAGE, chunk_tokens=CHUNK)
    assert len(lengths) <= AT_ONCE
    prompts = [prompt_of(length, seed) for seed, length in zip(range(AT_ONCE), itertools.cycle(lengths))]
    config = read_config(folder)
    layout = model_class(config["model_type"]).layout(
        config, ModelOptions(torch.float32, torch.device("cpu"), PAGE)
    )
    expected = {"prefill": sum(map(len, prompts)) - AT_ONCE, "decode": AT_ONCE}
    for prompt, plane in itertools.product(prompts, layout.planes):
        pages = len(layout.manifest(len(prompt) - 1)[plane.name])
        expected[plane.role] = expected.get(plane.role, 0) + pages * plane.page_bytes

    def counts():
        computed = {
            role: baton.metric("baton_prompt_tokens_total", role=role) for role in ("prefill", "decode")
        }
        return computed | {
            plane.role: baton.metric("baton_transfer_bytes_total", plane=plane.role, transport=transport)
            for plane in layout.planes
        }

    before = counts()
    answers = complete_all(baton, prompts, 6)
    baton.wait_idle()
    assert {key: now - before[key] for key, now in counts().items()} == expected
    assert all(expected.values())
    assert all(baton.metric("baton_prompt_tokens_total", worker=worker["id"]) for worker in baton.workers())
    for answer in answers:
        assert_greedy(folder, answer.prompt, answer.tokens, answer.logprobs)


def calls_by_openai(client, seed, end_of_thought):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
        for name, schema in SCHEMAS.items()
    ]
    with client.chat.completions.stream(
        model="test",
        messages=[{"role": "user", "content": f"Errand {seed}"}],
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=seed == 0,
        seed=seed,
        max_tokens=4000,
        logit_bias={end_of_thought: 5},
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def calls_by_anthropic(client, seed):
    with client.messages.stream(
        model="test",
        messages=[{"role": "user", "content": f"Errand {seed}"}],
        tools=[{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()],
        tool_choice={"type": "any", "disable_parallel_tool_use": seed != 1},
        thinking={"type": "disabled"},
        max_tokens=4000,
        extra_body={"seed": seed},
    ) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, {block.type for block in message.content}) == ("tool_use", {"tool_use"})
    return [(block.name, block.input) for block in message.content]


class TestV4:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return write_variant("v4", tmp_path_factory.mktemp("v4"))

    @pytest.fixture(scope="class")
    @classmethod
    def baton(cls, folder):
        with pools(folder, "nixl") as baton:
            yield baton

    def test_answers_equal_transformers(self, baton, folder):
        check_against_transformers(baton, folder, "nixl")

    @pytest.mark.timeout(1200)
    @pytest.mark.parametrize("streams", [8, pytest.param(AT_ONCE, marks=pytest.mark.full)])
    def test_required_calls_fit_their_schemas_in_both_sdks(self, baton, folder, streams):
        end_of_thought = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("</think>")
        committed = baton.metric("baton_handoffs_total", outcome="committed")
        first = baton.openai()
        second = anthropic.Anthropic(base_url=baton.url, api_key="none", max_retries=0, timeout=300)

        def calls(seed):
            return (
                calls_by_anthropic(second, seed) if seed % 2 else calls_by_openai(first, seed, end_of_thought)
            )

        with first, second, ThreadPoolExecutor(streams) as threads:
            # The first two seeds allow parallel calls, of which a random model makes many.
            turns = list(threads.map(calls, range(AT_ONCE - streams, AT_ONCE)))
        assert all(turns)
        for name, arguments in itertools.chain(*turns):
            jsonschema.validate(arguments, SCHEMAS[name])
        assert len({name for name, _ in itertools.chain(*turns)}) >= (2 if streams < AT_ONCE else 3)
        # The requests of each SDK share a cold prefix, which moves once.
        assert baton.metric("baton_handoffs_total", outcome="committed") >= committed + 2
        baton.wait_idle()


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "transport"), list(zip(VARIANTS, itertools.cycle(["grpc", "nixl"]), strict=False))
)
def test_every_config_equals_transformers(variant, transport, tmp_path):
    folder = write_variant(variant, tmp_path)
    with pools(folder, transport) as baton:
        check_against_transformers(baton, folder, transport)
