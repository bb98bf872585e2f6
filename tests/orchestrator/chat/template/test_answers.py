"""A template's model is held to its tool format, and read in it, through the real router."""

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from tests.support.api import metric
from tests.support.scripted import scripted_router
from tests.support.templates import call, result, say, write_template_folder

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "{% endfor %}"
)
MAY_THINK = TEMPLATE + "{{ '<think></think>' if not enable_thinking }}"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOLS = [{"function": {"name": "tides", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "tides", "arguments": {}}\n</tool_call>'
THOUGHT = f"<think>\nLook it up.</think>\n\n{CALL}"
HISTORY = [say("user", "?"), say("assistant", tool_calls=[call("a", "tides", "{}")]), result("a", "Noon.")]


@pytest.mark.parametrize(
    ("template", "reasons"), [(MAY_THINK, True), (TEMPLATE, False)], ids=["may think", "cannot"]
)
def test_only_a_model_that_reasons_may_think_before_a_call_or_miss_its_reasoning(tmp_path, template, reasons):
    write_template_folder(tmp_path, template, MARKERS)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    before = metric("baton_stripped_reasoning_turns_total")
    with scripted_router(tmp_path, tool_format="hermes") as router:
        router.backend.answer = lambda _: THOUGHT
        for thinking in (True, False):
            body = {
                "messages": HISTORY,
                "tools": TOOLS,
                "tool_choice": "required",
                "enable_thinking": thinking,
            }
            message = router.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
            assert message["reasoning_content"] == "Look it up."
            assert message["tool_calls"][0]["function"] == {"name": "tides", "arguments": "{}"}
    assert metric("baton_stripped_reasoning_turns_total") == before + reasons

    def admits(request, text):
        matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=257), request.grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

    admitted = [
        [admits(request, text) for text in (CALL, THOUGHT, "No.")] for request in router.backend.requests
    ]
    assert admitted == [[True, reasons, False], [True, False, False]]
