"""Writing calls as each family's chat template does, and checking what the parser makes of them."""

import json
import re
from functools import cache

from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.chat.tool_formats.recording import reading
from orchestrator.chat.tool_formats.registry import TOOL_FORMATS
from tests.support.dsml import checked, recording
from tests.support.grammars import RandomModel, byte_tokenizer
from tests.support.paths import shared

NAMES = ["hermes", "qwen3-coder", "glm", "kimi-k2", "llama3"]
IN_TAGS = ["qwen3-coder", "glm"]
"""The formats whose parameters are tags, where the others' are JSON."""
TEMPLATES = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "Qwen3-Coder": "qwen3-coder",
    "Qwen3.5-4B": "qwen3-coder",
    "GLM-4.6": "glm",
    "GLM-4.7-Flash": "glm",
    "moonshotai-Kimi-K2": "kimi-k2",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
}
TYPES = {"s": "string", "n": "integer", "on": "boolean", "a": "array", "maybe": ["string", "null"]}
TOOLS = {"f": {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}, "g": {}}
CALLS = [
    ("f", {"s": ' <p>"港"</p>\n\n12\n', "n": -5, "on": True, "a": [{"k": None}, 1.5], "maybe": "7"}),
    ("g", {}),
]
WORDS = [*'<>/|"\\\n\r\t {}[],:;a港🌙', "\n\n", "</", "word", "</thin", "<tool_", "true", "-5"]


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _text(value):
    return value if isinstance(value, str) else _json(value)


def _call(name, tool, arguments, index):
    if name == "hermes":
        return f"<tool_call>\n{_json({'name': tool, 'arguments': arguments})}\n</tool_call>"
    if name == "llama3":
        return _json({"name": tool, "parameters": arguments})
    if name == "kimi-k2":
        head = f"<|tool_call_begin|>functions.{tool}:{index}"
        return f"{head}<|tool_call_argument_begin|>{_json(arguments)}<|tool_call_end|>"
    if name == "glm":
        pairs = (f"<arg_key>{k}</arg_key>\n<arg_value>{_text(v)}</arg_value>\n" for k, v in arguments.items())
        return f"<tool_call>{tool}\n{''.join(pairs)}</tool_call>"
    pairs = (f"<parameter={k}>\n{_text(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={tool}>\n{''.join(pairs)}</function>\n</tool_call>"


def written(name, calls, content=""):
    """An answer with these (tool, arguments) pairs."""
    each = [_call(name, *call, index) for index, call in enumerate(calls)]
    if name == "kimi-k2":
        return f"{content}<|tool_calls_section_begin|>{''.join(each)}<|tool_calls_section_end|>"
    if name == "llama3":
        return (content and content + "<|python_tag|>") + "; ".join(each)
    return (content and content + "\n\n") + "\n".join(each)


def template_source(template):
    return shared("data", "templates", f"{template}.jinja").read_text()


def written_by(template):
    """The markup that a real template writes for as many of `CALLS` as it takes, and those calls."""
    calls = CALLS[: 1 if TEMPLATES[template] == "llama3" else None]
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **_: _json(value)
    past = [
        {"id": f"functions.{tool}:{index}", "function": {"name": tool, "arguments": arguments}}
        for index, (tool, arguments) in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "@@"}, {"role": "assistant", "content": "", "tool_calls": past}]
    tools = [{"function": {"name": "g", "description": "", "parameters": {"properties": {}}}}]
    text = environment.from_string(template_source(template)).render(
        messages=messages, tools=tools, bos_token=""
    )
    turn = re.search(
        r'(?s)(<\|?tool_call|\{"name").*?(?=<\|(im_end|eot_id|end_of_text)\|>|\Z)', text.split("@@")[1]
    )
    return turn[0], calls


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(10)))


def random_calls(rng):
    def arguments():
        values = {
            "s": random_text(rng),
            "n": rng.choice([0, -5, 2**70]),
            "on": rng.random() < 0.5,
            "a": [{random_text(rng): random_text(rng)}, 1e-7, None][: rng.randrange(4)],
            "maybe": rng.choice([None, random_text(rng), "long " * 30]),
        }
        return dict(rng.sample(list(values.items()), rng.randrange(5)))

    return [("f", arguments()) for _ in range(rng.randint(1, 3))]


def events_of(name, chunks, schemas, **fields):
    tool_format = TOOL_FORMATS[name]
    events = recording("", schemas, **fields).events(chunks, tool_format)
    return checked(events, re.compile(tool_format.banned.pattern))


def read(name, output, schemas, **fields):
    """The reading, which must be the same whole as by the character. A fault's kind is its outcome."""
    events = events_of(name, [output], schemas, **fields)
    assert events_of(name, output, schemas, **fields) == events
    result = reading(events)
    result["calls"] = [(call["name"], call["arguments"]) for call in result["calls"]]
    return result | ({"outcome": events[-1].kind} if result["outcome"] != "ok" else {})


@cache
def model(name, markers):
    """A random model whose tags are `special` tokens, `added` tokens or plain `text`."""
    tokenizer, tags = byte_tokenizer(), list(TOOL_FORMATS[name].markers)
    if name == "qwen3-coder":  # As in its vocabulary.
        tags = [tag for tag in tags if "tool_call" in tag or "think" in tag]
    if markers != "text":
        (tokenizer.add_special_tokens if markers == "special" else tokenizer.add_tokens)(tags)
    # Long tokens end a random walk's strings. None may look like a tag, which llguidance takes for special.
    endings = [
        "\n</parameter",
        "/arg_value",
        "/think",
        "tool_call",
        "|tool_calls_section_begin|",
        "|python_tag|",
    ]
    tokenizer.add_tokens(['",', '"}', '"]', '":', "e9"])
    if markers == "text" or name == "qwen3-coder":
        tokenizer.add_tokens([ending + ">" for ending in endings[: None if markers == "text" else 1]])
    if markers == "text":
        tokenizer.add_tokens([" </arg_value>", " </think>"][1 - (name == "glm") :])
    return RandomModel(tokenizer, tags if markers != "text" else ())
