"""The costly requests."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.costly import schemas
from orchestrator.api.replies.openai import MAX_ECHOED_IDS
from orchestrator.api.requests.values import MAX_NON_INTEGERS, MAX_VALUES
from orchestrator.config.api import ApiSettings

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
_MIB = 1 << 20


@dataclass(frozen=True)
class Case:
    body: Callable[[], bytes]
    statuses: set[int]
    """Those that its callers may get."""
    callers: int = 2
    stalls: bool = False
    """Whether the upload stops one byte short."""
    reads: bool = True
    """Whether it waits for the status. No caller reads further."""
    path: str = CHAT


def chat(**fields: Any) -> bytes:
    return json.dumps({"messages": HI, "max_tokens": 1} | fields).encode()


def with_tool(schema: schemas.Schema) -> bytes:
    return chat(tools=[{"function": {"name": "a", "parameters": schema, "strict": True}}])


def _repeated(template: bytes, item: bytes, count: int) -> bytes:
    return template.replace(b'"ITEMS"', b"[%b%b]" % ((item + b",") * (count - 1), item))


def _unknown(item: bytes, count: int) -> bytes:
    return _repeated(chat(unknown="ITEMS"), item, count)


def _parts(count: int) -> bytes:
    template = chat(messages=[{"role": "user", "content": "ITEMS"}])
    return _repeated(template, b'{"type":"text","text":"a"}', count)


def _wide_text() -> bytes:
    """One emoji makes Python keep four bytes for each character, and a lone surrogate forces a repair."""
    return chat(messages=[{"role": "user", "content": "\U0001f3b2 \ud800" + "a " * (15 * _MIB)}])


def _long_prompt() -> bytes:
    return chat(messages=[{"role": "user", "content": "word " * 1_000_000}])


def _echoed_metadata() -> bytes:
    fields = {"input": "hi", "stream": True, "max_output_tokens": 1, "metadata": {"a": "x" * (20 * _MIB)}}
    return json.dumps(fields).encode()


def _rare_characters() -> bytes:
    """Just under five for each place in the context. Each is four bytes, and about as many tokens."""
    text = "".join(map(chr, range(0x20000, 0x28000))) * 159
    return json.dumps({"messages": [{"role": "user", "content": text}]}, ensure_ascii=False).encode()


def _repeated_runs() -> bytes:
    run = "".join(map(chr, range(0x20000, 0x20800))) + "<think>"
    return json.dumps({"prompt": run * 3000}, ensure_ascii=False).encode()


def _echoed_ids(n: int, tokens: int) -> bytes:
    fields = {"prompt": [100_000] * tokens, "n": n, "max_tokens": 1, "return_token_ids": True}
    return json.dumps(fields).encode()


CASES = {
    "allOf of 40 patterns": Case(lambda: with_tool(schemas.ALL_OF), {400}),
    "the same in groups": Case(lambda: with_tool(schemas.disguised()), {400, 503}),
    "400 patternProperties": Case(lambda: with_tool(schemas.PATTERN_PROPERTIES), {400}),
    "400 $refs to 3,000 constants": Case(lambda: with_tool(schemas.REFERENCES), {200, 400}),
    "100 stalled uploads": Case(lambda: b" " * ApiSettings.max_body_bytes, {429}, callers=100, stalls=True),
    "unread streams": Case(
        lambda: chat(stream=True, n=15, max_tokens=None, logprobs=True, top_logprobs=20),
        set(),
        callers=1,
        reads=False,
    ),
    "30 MiB of []": Case(lambda: _unknown(b"[]", 10 * _MIB), {400}),
    "20 MiB of content parts": Case(lambda: _parts(20 * _MIB // 27), {400}),
    "[] up to the limit": Case(lambda: _unknown(b"[]", MAX_NON_INTEGERS - 20), {200}),
    "integers up to the limit": Case(lambda: _unknown(b"1234567", MAX_VALUES - 20), {200}),
    "content parts up to the limit": Case(lambda: _parts(MAX_NON_INTEGERS // 5 - 20), {200}),
    "15 prompts of 1M tokens": Case(_long_prompt, {200, 429}, callers=15),
    "30 MiB of text": Case(_wide_text, {400}),
    "24 unread echoes of 20 MiB": Case(_echoed_metadata, {200, 429}, callers=24, path="/v1/responses"),
    "5M rare characters": Case(_rare_characters, {400}),
    "one text 3,000 times": Case(_repeated_runs, {400}, path="/tokenize"),
    "a prompt's ids 128 times": Case(lambda: _echoed_ids(128, 130_000), {400}, path="/v1/completions"),
    "echoed ids up to the limit": Case(
        lambda: _echoed_ids(4, MAX_ECHOED_IDS // 4), {200}, path="/v1/completions"
    ),
}
