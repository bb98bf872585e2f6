"""Writing calls as each family's chat template does, and checking what the parser makes of them."""

import json
import re
from functools import cache

from orchestrator.chat.tool_formats.recording import reading
from orchestrator.chat.tool_formats.registry import TOOL_FORMATS
from tests.support.dsml import checked, recording
from tests.support.grammars import RandomModel, byte_tokenizer

NAMES = ["hermes", "qwen3-coder", "glm", "kimi-k2", "llama3"]
IN_TAGS = ["qwen3-coder", "glm"]
"""The formats whose parameters are tags, where the others' are JSON."""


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
