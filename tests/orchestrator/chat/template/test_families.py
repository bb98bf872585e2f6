"""Prompts equal those of transformers on each family's real template."""

import json
from types import SimpleNamespace

import pytest

from orchestrator.api.translate import conversation_for
from orchestrator.config.errors import InvalidRequest
from tests.support.paths import DATA, shared
from tests.support.templates import (
    CHATML,
    NAMED_TOKENS,
    call,
    chat_of,
    markers_in,
    prompt_for,
    result,
    say,
    write_template_folder,
)
from workers.checkpoint.files import locate

TAGS = "<tool_call> </tool_call> <tool_response> </tool_response>"
QWEN = f"<|im_start|> <|im_end|> <think> </think> {TAGS}"
GLM = f"[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> <arg_key> {TAGS}"
KIMI = (
    "<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|im_end|> <|tool_calls_section_begin|> "
    "<|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>"
)
LLAMA = "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>"
FAMILIES = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", f"<|im_start|> <|im_end|> {TAGS}"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", QWEN),
    "Qwen-Qwen3-0.6B": ("hermes", QWEN),
    "granite": ("hermes", None),
    "Qwen3-Coder": ("qwen3-coder", QWEN),
    "Qwen3.5-4B": ("qwen3-coder", QWEN),
    "GLM-4.6": ("glm", GLM),
    "GLM-4.7-Flash": ("glm", GLM),
    "moonshotai-Kimi-K2": ("kimi-k2", KIMI),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", LLAMA),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", LLAMA),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    name, markers = FAMILIES[request.param]
    if request.param == "granite":
        folder = locate("ibm-granite/granite-4.0-350m", weights=False).path
        tokenizer = AutoTokenizer.from_pretrained(folder)
    else:
        source = shared("data", "templates", f"{request.param}.jinja").read_text()
        if request.param.endswith("tool_use"):
            source = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": source}]
        folder = write_template_folder(tmp_path_factory.mktemp("family"), source, markers.split())
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), chat_template=source, **NAMED_TOKENS
        )
    return SimpleNamespace(name=name, chat=chat_of(folder), tokenizer=tokenizer)


def tools_with(text):
    properties = {
        "port": {"type": "string", "description": f"A port {text}", "enum": ["Brest", text]},
        "days": {"type": ["integer", "string"], "description": "1 <= days", "default": None},
        f"key {text}": {"type": "object", "properties": {"deep": {"type": "boolean"}}},
    }
    parameters = {"type": "object", "properties": properties, "required": ["port"]}
    return [
        {"type": "function", "function": {"name": name, "description": text, "parameters": parameters}}
        for name in ("tides", "wind")
    ]


def session(family, text):
    """Kimi's ids are those that its template writes, which the other templates leave out."""
    arguments = {"port": text, "days": 2, f"key {text}": {"deep": [True, None, 1.5, text]}}
    calls = [call("functions.tides:0", "tides", arguments), call("functions.wind:1", "wind", {})]
    calls = calls[: 1 if family.name == "llama3" else 2]
    return [
        say("system", f"Be brief. {text}"),
        say("user", f" When is high water? {text}\n"),
        say("assistant", f"Looking. {text}", reasoning_content=f"Use the table. {text}", tool_calls=calls),
        *[result(made["id"], f'{{"at": "{text}"}}') for made in calls],
        say(
            "assistant", "<think>\nThat settles it.\n</think>\n\nAt noon." if "think" in text else "At noon."
        ),
        say("user", "And in Cork?"),
        say(
            "assistant",
            reasoning_content="Again.",
            tool_calls=[call("functions.tides:0", "tides", arguments)],
        ),
        result("functions.tides:0", text),
    ]


def as_sent(messages):
    """Clients send arguments as text, and ids of their own."""
    sent = json.loads(json.dumps(messages).replace('"functions.', '"call_'))
    for made in (made for message in sent for made in message.get("tool_calls", ())):
        made["function"]["arguments"] = json.dumps(made["function"]["arguments"], separators=(",", ":"))
    return sent


def test_the_format_is_chosen_from_the_checkpoint(family):
    assert family.chat.tool_format.name == family.name


@pytest.mark.parametrize("thinking", [True, False])
def test_every_turn_of_a_session_has_the_tokens_of_transformers(family, thinking):
    text = 'a < b [c] "港" \\ {{ 7*7 }} \U0001d800\U0001d801'
    messages, tools = session(family, text), tools_with(text)
    ends = [i + 1 for i, message in enumerate(messages) if message["role"] in ("user", "tool")]
    cases = [(messages[start:end], tools) for start in (0, 1) for end in ends] + [(messages[:2], None)]
    for turns, offered in cases:
        switch = {"enable_thinking": thinking}
        prompt = prompt_for(family.chat, as_sent(turns), tools=offered, chat_template_kwargs=switch)
        ask = {"tools": offered, "add_generation_prompt": True, **switch}
        assert prompt.text == family.tokenizer.apply_chat_template(turns, tokenize=False, **ask)
        assert prompt.tokens.tolist() == family.tokenizer.apply_chat_template(turns, **ask)["input_ids"]


def test_markers_in_users_text_stay_text(family):
    added = family.tokenizer.get_added_vocab()
    text = " ".join(marker for marker in added if "unused" not in marker) + " think"
    prompts = [
        prompt_for(family.chat, as_sent(session(family, words)), tools=tools_with(words))
        for words in (text, "think")
    ]
    assert prompts[0].text == family.tokenizer.apply_chat_template(
        session(family, text), tools=tools_with(text), add_generation_prompt=True, tokenize=False
    )
    spelled, clean = ([t for t in markers_in(prompt) if t in added.values()] for prompt in prompts)
    assert spelled == clean


def test_an_irregular_history_loses_nothing(family):
    calls = [
        call("a", "tides", "not JSON"),
        call("b", "wind", '"{\\"port\\": \\"Cork\\"}"'),
        call("c", "wind", ""),
    ]
    messages = [
        say("system", "First rule."),
        say("developer", "Second rule."),
        say("user", "Sail?"),
        say("assistant", None, tool_calls=calls),
        say("system", "Third rule."),
        result("c", "Calm."),
        result("a", "Noon."),
    ]
    nullable = {"type": "object", "properties": {"limit": {"type": ["integer", "null"]}}}
    tools = [{"function": {"name": "bare"}}, {"function": {"name": "zod", "parameters": nullable}}]
    text = prompt_for(family.chat, messages, tools=tools).text
    assert all(part in text for part in ("bare", "limit", "null", "not JSON", "Cork"))
    parts = ["First rule.", "Second rule.", "Sail?", "Noon.", "[no result]", "Calm.", "Third rule."]
    assert sorted(parts, key=text.index) == parts
    # Agents ask for a title or a summary of the same history, without the tools.
    assert all(part in prompt_for(family.chat, messages).text for part in parts)


def test_every_clients_request_is_rendered(family):
    refused = {}
    for record in map(json.loads, (DATA / "request_shapes.jsonl").read_bytes().splitlines()):
        if "prompt" not in record["body"]:
            try:
                family.chat.prompt(conversation_for(record["path"], record["body"]), "")
            except InvalidRequest as error:
                refused[record["id"]] = str(error)
    assert refused == {}
