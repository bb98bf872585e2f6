"""Requests as real clients send them. tests/data/README.md says where they come from."""

import json

import pytest

from tests.support.api import events
from tests.support.paths import DATA

SHAPES = [json.loads(line) for line in (DATA / "request_shapes.jsonl").read_bytes().splitlines()]


def texts(value, wanted=False):
    """The text of a history: its content, reasoning and results."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from texts(child, key in ("content", "text", "output", "reasoning", "reasoning_content"))
    elif isinstance(value, list):
        for child in value:
            yield from texts(child)
    elif wanted and isinstance(value, str):
        yield value


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape["id"])
def test_it_is_served_with_its_whole_history(http, backend, shape):
    body = shape["body"]
    response = http.post(shape["path"], json=body, headers=shape["headers"])
    assert response.status_code == 200, response.text
    if shape["path"].endswith("count_tokens"):
        assert response.json()["input_tokens"] > 0
        return
    replies = events(response) if body.get("stream") else [response.json()]
    assert not any(reply.get("error") or reply.get("type") == "response.failed" for reply in replies)
    assert "Hello" in json.dumps(replies)
    history = [body.get(key) for key in ("system", "messages", "input")]
    assert [text for text in texts(history) if text not in backend.prompts[0]] == []
