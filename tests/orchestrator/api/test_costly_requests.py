"""How long a bystander waits is for `python -m benchmarks.costly` to judge."""

import json
import random
import socket
from functools import partial

import pytest

from benchmarks.costly.cases import CASES, HI, Case, chat, with_tool
from benchmarks.costly.measure import MEMORY_BOUND, measure, start_router
from benchmarks.costly.schemas import disguised
from tests.support.costly_schemas import random_schema
from tests.support.waiting import wait_for

SLOW = {
    "100 stalled uploads",
    "the same in groups",
    "content parts up to the limit",
    "30 MiB of text",
    "integers up to the limit",
    "15 prompts of 1M tokens",
    "24 unread echoes of 20 MiB",
    "5M rare characters",
}


@pytest.fixture(scope="module")
def router():
    with start_router() as router:
        yield router


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.full] * (n in SLOW)) for n in CASES])
def test_a_costly_request_leaves_the_others_served(router, name):
    case, before = CASES[name], router.memory()
    result = measure(router, case)
    assert result.statuses <= case.statuses
    assert result.statuses or not case.reads
    assert result.peak_memory < MEMORY_BOUND
    assert result.peak_memory - before < 2 << 30 or name == "30 MiB of text"


def test_costly_schemas_hold_up_no_small_request_and_end_with_their_callers(router):
    def builds():
        return sum(len(builder.children()) for builder in router.process.children())

    connections = [socket.create_connection(("127.0.0.1", router.port)) for _ in range(8)]
    try:
        for n, connection in enumerate(connections):
            body = with_tool(disguised(n + 1))
            head = b"POST /chat/completions HTTP/1.1\r\nx-api-key: other\r\ncontent-length: %d\r\n\r\n"
            connection.sendall(head % len(body) + body)
        wait_for(builds)
        small = with_tool({"type": "object", "properties": {"b": {}}})
        assert router.http.post("/chat/completions", content=small, timeout=10).status_code == 200
        wait_for(builds, seconds=5)
    finally:
        for connection in connections:
            connection.close()
    wait_for(lambda: not builds(), seconds=4)


def random_body(rng, max_bytes):
    """A random schema, or one small value repeated in a random field. One in four is then damaged."""
    if rng.random() < 0.3:
        raw = with_tool(random_schema(rng))
    else:
        item = rng.choice(
            [[], {}, [[[]]], 1, 1e-9, 10**400, None, "", "🎲\ud800", "\\", HI[0], {"text": "a"}]
        )
        many = [item] * (int(max_bytes ** rng.uniform(0.5, 1)) // (len(json.dumps(item)) + 2))
        field = rng.choice(["unknown", "messages", "tools", "stop", "chat_template_kwargs", "content"])
        raw = chat(messages=[HI[0] | {field: many}]) if field == "content" else chat(**{field: many})
    if rng.random() < 0.25:
        at = rng.randrange(len(raw))
        raw = raw[:at] + rng.choice([b'"', b"\\", b"\xff", b"[" * 5000]) + raw[at + 1 :]
    return raw


@pytest.mark.parametrize(
    ("rounds", "max_bytes"),
    [(12, 2 << 20), pytest.param(150, 31 << 20, marks=[pytest.mark.full, pytest.mark.timeout(900)])],
)
def test_random_bodies_are_served_or_refused_under_the_memory_bound(router, rounds, max_bytes):
    statuses = set()
    for seed in range(rounds):
        case = Case(partial(random_body, random.Random(seed), max_bytes), {200, 400})
        result = measure(router, case)
        assert result.statuses <= case.statuses, seed
        assert result.peak_memory < MEMORY_BOUND, seed
        statuses |= result.statuses
    assert statuses == {200, 400}
