"""On well-formed output, Baton reads the calls that vLLM's parsers read. `make test-vllm` runs this."""

import json
import random

import pytest

from orchestrator.chat.tool_formats.registry import TOOL_FORMATS
from tests.support.grammars import byte_tokenizer
from tests.support.tagged import NAMES, TEMPLATES, TOOLS, random_calls, read, written, written_by

parsers = pytest.importorskip("vllm.tool_parsers")

THEIR_NAMES = {
    "hermes": "hermes",
    "qwen3-coder": "qwen3_coder",
    "glm": "glm47",
    "kimi-k2": "kimi_k2",
    "llama3": "llama3_json",
}


def vllm_reader(name):
    from transformers import PreTrainedTokenizerFast
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
    tokenizer.add_tokens(list(TOOL_FORMATS[name].markers))
    tools = [
        {"type": "function", "function": {"name": tool, "parameters": {"type": "object", **schema}}}
        for tool, schema in TOOLS.items()
    ]
    request = ChatCompletionRequest(model="m", messages=[], tools=tools, tool_choice="auto")
    parser = parsers.ToolParserManager.get_tool_parser(THEIR_NAMES[name])

    def calls(output):
        found = parser(tokenizer, request.tools).extract_tool_calls(output, request).tool_calls
        return [(call.function.name, json.loads(call.function.arguments)) for call in found]

    return calls


@pytest.mark.parametrize("name", NAMES)
def test_random_calls(name):
    theirs = vllm_reader(name)
    for seed in range(200):
        rng = random.Random(seed)
        calls = random_calls(rng)
        output = written(name, calls, rng.choice(["", "Let me look."]))
        assert read(name, output, TOOLS)["calls"] == theirs(output) == calls, output


@pytest.mark.parametrize(("template", "name"), TEMPLATES.items())
def test_the_calls_that_a_real_template_writes(template, name):
    output, calls = written_by(template)
    assert read(name, output, TOOLS)["calls"] == vllm_reader(name)(output) == calls
