import asyncio
import json
import random

import pytest
from starlette.requests import Request

from orchestrator.api.errors import ApiError
from orchestrator.api.http import body
from orchestrator.api.requests import parsing, values
from orchestrator.config.errors import InvalidRequest
from tests.support.api import BODIES

PIECES = ["\\", '"', ",", "[", "{", ":", "e.", "\\\\", "é", "∢", "屜", "🎲", "\n"]


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))

    kind = rng.randrange(6 if depth < 4 else 4)
    if kind < 4:
        return [rng.randrange(-9, 999), text(), True, 1.5][kind]
    members = [random_value(rng, depth + 1) for _ in range(rng.randint(1, 4))]
    return members if kind == 4 else {text(): member for member in members}


def non_integers(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(non_integers, value.values()))
    return 1 + sum(map(non_integers, value)) if isinstance(value, list) else type(value) is not int


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_values_are_counted_exactly_wherever_a_slice_ends(monkeypatch, encoding):
    rng = random.Random(encoding)
    for _ in range(150):
        sent = {"a": random_value(rng), "padding": " " * 1000}
        raw = json.dumps(sent, ensure_ascii=rng.random() < 0.5).encode(encoding)
        monkeypatch.setattr(values, "_SLICE_BYTES", rng.randint(1, 40))
        monkeypatch.setattr(values, "MAX_NON_INTEGERS", non_integers(sent))
        assert parsing.parse_json(raw) == sent
        monkeypatch.setattr(values, "MAX_NON_INTEGERS", non_integers(sent) - 1)
        with pytest.raises(InvalidRequest, match="other than integers"):
            parsing.parse_json(raw)


def test_lone_surrogates_are_repaired_at_any_depth_and_keys_keep_their_order():
    parsed = parsing.parse_json(json.dumps({"a": [{"z\ud800": ["🎲\udc00"], "b": "\ud800"}]}).encode())
    assert list(parsed["a"][0].items()) == [("z\ufffd", ["🎲\ufffd"]), ("b", "\ufffd")]


def test_a_million_token_ids_pass_and_more_values_or_digits_do_not():
    assert len(parsing.parse_json(b'{"prompt": [%b1]}' % (b"1," * (1 << 20)))["prompt"]) > 1 << 20
    with pytest.raises(InvalidRequest, match="2,000,000 values"):
        parsing.parse_json(b'{"prompt": [%b1]}' % (b"1," * 2_000_000))
    with pytest.raises(InvalidRequest, match="500 digits"):
        parsing.parse_json(b'{"a": [%b1]}' % ((b"9" * 4000 + b",") * 300))


@pytest.mark.parametrize("path", [*BODIES, "/tokenize", "/v1/messages/count_tokens"])
def test_a_damaged_body_is_served_or_refused(http, path):
    rng = random.Random(path)
    junk = [b"", b"\0", b"\xff", b"\\ud800", b"\\", b'"', b"[" * 2000, b"1e999", b"null", b" ", b"[]", b"a"]
    statuses = set()
    for _ in range(60):
        sent = BODIES.get(path, BODIES["/v1/messages"]) | {"x": random_value(rng)}
        raw = bytearray(json.dumps(sent).encode())
        at = rng.randrange(len(raw))
        raw[at : at + rng.choice([0, 0, 1, 9])] = rng.choice(junk)
        statuses.add(http.post(path, content=bytes(raw)).status_code)
    assert {200, 400} <= statuses <= {200, 400, 404}


@pytest.mark.parametrize(("limit", "pause"), [("SILENCE_SECONDS", 60), ("UPLOAD_SECONDS", 0.01)])
async def test_an_upload_that_stalls_or_trickles_gets_408(monkeypatch, limit, pause):
    async def receive():
        await asyncio.sleep(pause)
        return {"type": "http.request", "body": b" ", "more_body": True}

    monkeypatch.setattr(body, limit, 0.1)
    with pytest.raises(ApiError) as refused:
        await asyncio.wait_for(body.read_body(Request({"type": "http", "headers": []}, receive), 1 << 20), 10)
    assert (refused.value.status, refused.value.headers) == (408, {"connection": "close"})
