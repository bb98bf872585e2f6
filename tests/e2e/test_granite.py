"""A real model calls tools for the real SDKs, through a handoff, on each engine."""

import json
import re

import pytest

from tests.support.cluster import serve
from tests.support.paths import ROOT
from tests.support.sglang_workers import needs_sglang
from tests.support.vllm_workers import needs_vllm

pytestmark = pytest.mark.timeout(900)

MODEL = "ibm-granite/granite-4.0-350m"
ENGINES = {
    "torch": {"cache_tokens": 2048},
    "vllm": {"engine": "vllm", "max_length": 1024, "vllm_options": '{"kv_cache_memory_bytes": 268435456}'},
    "sglang": {"engine": "sglang", "max_length": 1024, "cache_tokens": 2048},
}
NAME, DESCRIPTION = "get_weather", "Get the current weather in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = {"role": "user", "content": "What is the weather in Lisbon?"}
RESULT = '{"celsius": 23}'


@pytest.fixture(
    scope="module",
    params=[
        "torch",
        pytest.param("vllm", marks=[needs_vllm, pytest.mark.full]),
        pytest.param("sglang", marks=[needs_sglang, pytest.mark.full]),
    ],
)
def baton(request):
    with serve(MODEL, served_model_name=None, dtype="float32", **ENGINES[request.param]) as baton:
        yield baton


@pytest.fixture(autouse=True)
def crosses_the_handoff(baton):
    before = baton.metric("baton_transfer_bytes_total")
    yield
    baton.wait_idle()
    assert baton.metric("baton_transfer_bytes_total") > before


def test_the_readmes_tool_loop(baton, capsys):
    readme = (ROOT / "README.md").read_text()
    assert f"--model {MODEL}" in readme
    example, printed = re.search(r"```python\n([^`]*)```\n\nIt prints `([^`]*)`", readme).groups()
    exec(example.replace("http://127.0.0.1:8000", baton.url), {})
    assert capsys.readouterr().out == printed + "\n"


def test_the_openai_sdk_completes_a_tool_loop(baton):
    completions = baton.openai().chat.completions
    function = {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}
    ask = {
        "model": MODEL,
        "temperature": 0,
        "max_tokens": 48,
        "tools": [{"type": "function", "function": function}],
    }

    def said(choice):
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason

    def answer(*messages):
        whole = completions.create(messages=messages, **ask).choices[0]
        with completions.stream(messages=messages, **ask) as stream:
            assert said(stream.get_final_completion().choices[0]) == said(whole)
        return whole

    first = answer(QUESTION)
    assert said(first) == ("", [(NAME, {"city": "Lisbon"})], "tool_calls")
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": RESULT}
    text, *end = said(answer(QUESTION, first.message, result))
    assert "23" in text and end == [[], "stop"]


def test_the_anthropic_sdk_completes_a_tool_loop(baton):
    import anthropic

    client = anthropic.Anthropic(base_url=baton.url, api_key="none", max_retries=0, timeout=300)
    tool = {"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}
    ask = {"model": MODEL, "extra_body": {"temperature": 0}, "max_tokens": 48, "tools": [tool]}

    def said(message):
        blocks = [(b.name, b.input) if b.type == "tool_use" else b.text for b in message.content]
        return blocks, message.stop_reason

    def answer(*messages):
        whole = client.messages.create(messages=messages, **ask)
        with client.messages.stream(messages=messages, **ask) as stream:
            assert said(stream.get_final_message()) == said(whole)
        return whole

    first = answer(QUESTION)
    assert said(first) == ([(NAME, {"city": "Lisbon"})], "tool_use")
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": RESULT}
    turns = {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
    (text,), reason = said(answer(QUESTION, *turns))
    assert "23" in text and reason == "end_turn"
