"""What the APIs spell alike."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.api.fields import Fields
from orchestrator.api.job import Options
from orchestrator.chat.conversation import Effort, ResponseFormat, Tool, ToolChoice
from orchestrator.config.errors import InvalidRequest
from workers.api.request import Sampling

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_TOOLS = 1024

PART_SEPARATOR = "\n\n"
EFFORTS: dict[str, Effort | None] = {
    "none": None,
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# Other servers' extensions that would change the answer, each with the value that changes nothing.
_UNSUPPORTED: dict[str, Any] = {
    "min_p": 0,
    "min_tokens": 0,
    "use_beam_search": False,
    "prompt_logprobs": None,
    "truncate_prompt_tokens": None,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "allowed_token_ids": None,
    "bad_words": [],
    "guided_json": None,
    "guided_regex": None,
    "guided_choice": None,
    "guided_grammar": None,
    "structured_outputs": None,
}


def read_options(
    body: Fields,
    vocab_size: int,
    *,
    max_tokens: int | None,
    n: int | None = None,
    logprobs: int | None = None,
    stop_key: str = "stop",
) -> Options:
    body.refuse(_UNSUPPORTED)
    top_p = body.number("top_p", 1, 0, 1)
    top_k = min(max(body.integer("top_k", -1) or 0, 0), vocab_size)
    salt = body.text("cache_salt")
    stop_tokens = body.get("stop_token_ids", list) or []
    if len(stop_tokens) > MAX_STOPS:
        body.fail("stop_token_ids", f"may hold at most {MAX_STOPS} ids")
    return Options(
        sampling=Sampling(
            temperature=body.number("temperature", 1, 0, 2),
            top_k=top_k if top_p else 1,  # The smallest nucleus is the best token alone.
            top_p=top_p or 1.0,
            presence_penalty=body.number("presence_penalty", 0, -2, 2),
            frequency_penalty=body.number("frequency_penalty", 0, -2, 2),
            repetition_penalty=body.number("repetition_penalty", 1, 0.01, 10),
            logit_bias=_logit_bias(body, vocab_size),
            logprobs=logprobs,
        ),
        seed=body.integer("seed"),
        n=n or 1,
        max_tokens=max_tokens,
        stop=_stops(body, stop_key),
        stop_tokens=token_ids(body, "stop_token_ids", stop_tokens, vocab_size),
        ignore_eos=body.flag("ignore_eos"),
        salt=hashlib.sha256(salt.encode()).digest() if salt else b"",
        priority=body.integer("priority", -(2**31), 2**31 - 1) or 0,
        session=body.text("prompt_cache_key"),
    )


def token_ids(body: Fields, key: str, values: list[Any], vocab_size: int) -> list[int]:
    if not all(type(value) is int and 0 <= value < vocab_size for value in values):
        body.fail(key, f"must hold token ids, from 0 to {vocab_size - 1}")
    return values


def _stops(body: Fields, key: str) -> list[str]:
    value = body.raw.get(key)
    stops = [] if value is None else value if isinstance(value, list) else [value]
    if len(stops) > MAX_STOPS or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stops):
        body.fail(key, f"must be at most {MAX_STOPS} strings, each of at most {MAX_STOP_LENGTH} characters")
    return [stop for stop in stops if stop]


def _logit_bias(body: Fields, vocab_size: int) -> dict[int, float]:
    biases = body.child("logit_bias")
    if len(biases.raw) > MAX_BIASES:
        body.fail("logit_bias", f"may hold at most {MAX_BIASES} tokens")
    tokens = [int(key) if key.isdecimal() and len(key) < 20 else key for key in biases.raw]
    values = [biases.number(key, 0, -100, 100) for key in biases.raw]
    return dict(zip(token_ids(body, "logit_bias", tokens, vocab_size), values, strict=True))


def content_parts(holder: Fields, key: str = "content") -> list[Fields]:
    """An array of parts. A string, in it or in its place, is a text part."""
    parts, path = holder.raw.get(key), holder.path(key)
    if not isinstance(parts, list):
        return [Fields({"text": holder.text(key)})]
    return [
        Fields({"text": part} if isinstance(part, str) else part, f"{path}[{index}]")
        for index, part in enumerate(parts)
    ]


def read_text(holder: Fields, key: str) -> str:
    """Any part but text, such as an image, is refused."""
    return PART_SEPARATOR.join(map(part_text, content_parts(holder, key)))


def part_text(part: Fields) -> str:
    kind = part.get("type", str) or "text"
    if kind not in _TEXT_PARTS:
        part.fail("type", f"is {kind[:64]!r}, which is not supported. Send text only", "unsupported_value")
    return part.require("refusal" if kind == "refusal" else "text", str)


def read_arguments(call: Fields) -> str:
    """A past call's arguments, as text. Some clients send the object itself."""
    arguments = call.raw.get("arguments")
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else json.dumps(arguments, ensure_ascii=False)


def read_effort(holder: Fields, key: str) -> str | None:
    return holder.one_of(key, EFFORTS) if holder.text(key) else None


def read_tool(function: Fields, keys: Mapping[str, str] | None = None) -> Tool:
    """`keys` maps the API's own keys to OpenAI's and drops the rest. The caller's order stays."""
    keys = keys or {key: key for key in function.raw}
    if not function.require("name", str):
        function.fail("name", "must not be empty")
    kinds: dict[str, type] = {"description": str, "parameters": dict, "strict": bool}
    for key, ours in keys.items():
        function.get(key, kinds.get(ours, object))
    return Tool(
        {keys[key]: value for key, value in function.raw.items() if key in keys and value is not None}
    )


def check_tools(tools: Sequence[Tool], choice: ToolChoice) -> None:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"`tools` may hold at most {MAX_TOOLS} tools.", param="tools")
    names: dict[str, Tool] = {}
    for tool in tools:
        if names.setdefault(tool.name, tool) != tool:
            raise InvalidRequest(f"`tools` has two different tools named {tool.name[:64]!r}.", param="tools")
    if choice.name is not None and choice.name not in names:
        raise InvalidRequest(
            f"`tool_choice` names {choice.name[:64]!r}, which is not in `tools`.", param="tool_choice"
        )
    if choice.mode == "required" and not tools:
        raise InvalidRequest("`tool_choice` asks for a call, but there are no `tools`.", param="tool_choice")


def openai_tool_choice(body: Fields, name: str | None) -> ToolChoice:
    """`name` is that of the one tool to call, where `tool_choice` is an object."""
    parallel = body.flag("parallel_tool_calls", True)
    mode = (
        "required" if name is not None else body.one_of("tool_choice", ("auto", "none", "required"), "auto")
    )
    return ToolChoice("auto" if mode == "auto" else "none" if mode == "none" else "required", name, parallel)


def read_response_format(form: Fields, schema_holder: Fields) -> ResponseFormat | None:
    match form.one_of("type", ("text", "json_object", "json_schema"), "text"):
        case "json_object":
            return ResponseFormat()
        case "json_schema":
            return ResponseFormat(schema_holder.require("schema", dict))
    return None
