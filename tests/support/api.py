"""Requests and readers that the tests of the HTTP APIs share."""

import json

from prometheus_client import REGISTRY

from tests.support.scripted import MODEL, broken_call, call_block

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
FUNCTION = {"name": "read", "description": "Read a file.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]

CALL = "Look first.</think>One moment." + call_block("read", path="café 🎲.txt")
BROKEN_CALL = "Look first.</think>" + broken_call("read", path="a.tx")
STRAY_MARKUP = "Look first.</think>Done.</｜DSML｜invoke>"

BODIES = {
    "/v1/completions": {"model": MODEL, "prompt": "Hi"},
    "/v1/chat/completions": {"model": MODEL, "messages": HI},
    "/v1/messages": {"model": MODEL, "messages": HI, "max_tokens": 99},
    "/v1/responses": {"model": MODEL, "input": HI},
}
"""The smallest request to each API."""


def events(response):
    """The JSON of each event of a stream."""
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


def metric(name, **labels):
    return REGISTRY.get_sample_value(name, labels) or 0
