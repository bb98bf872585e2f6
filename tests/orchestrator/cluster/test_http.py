import asyncio
import gc
import json
import logging
import re
import socket
import sys
import weakref
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
from tokenizers import Tokenizer

from orchestrator.api.app import create_app
from orchestrator.api.completion import completion
from orchestrator.api.replies import openai
from orchestrator.api.replies.responses import ResponsesReply
from orchestrator.chat.grammar.compiler import CompilerLimits
from orchestrator.cluster import http, http_connection
from orchestrator.config.api import ApiSettings
from tests.support.api import BODIES, CHAT_TOOLS, events, metric
from tests.support.scripted import MODEL, Pause, ScriptedBackend
from tests.support.waiting import until
from workers.checkpoint.tiny_model import write_tiny_model

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model("v4", tmp_path_factory.mktemp("model"))


@pytest.fixture
async def router(model, monkeypatch):
    monkeypatch.setattr(http, "_CHECK_SECONDS", 0.02)
    backend = ScriptedBackend(Tokenizer.from_file(str(model / "tokenizer.json")))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    app = create_app(backend, ApiSettings(str(model), MODEL, keep_alive_seconds=0.05))
    server = http.HttpServer(app, "127.0.0.1", port, 0.3)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client:
        yield SimpleNamespace(backend=backend, app=app, server=server, port=port, http=client)
    await server.stop()


@asynccontextmanager
async def connection(router, sent):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
    writer.write(sent)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def until_closed(reader):
    try:
        return await asyncio.wait_for(reader.read(), 10)
    except ConnectionResetError:
        return b""


def post(path=b"/v1/completions", **fields):
    body = json.dumps({"prompt": "a"} | fields).encode()
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (path, len(body), body)


async def test_the_end_of_a_drain_is_an_error_in_each_apis_shape(router, caplog):
    router.backend.answer = lambda _: ["a", Pause()]
    hang_ups = metric("baton_requests_total", api="chat", status="499")
    calls = {
        (path, stream): asyncio.create_task(router.http.post(path, json=body | {"stream": stream}))
        for path, body in BODIES.items()
        for stream in (False, True)
    }
    async with connection(router, post()[:-1]) as (upload, _):
        await until(lambda: len(router.backend.streams) == len(calls))
        await router.server.stop()
        assert (await until_closed(upload)).startswith(b"HTTP/1.1 503")
    for (path, stream), call in calls.items():
        response = await call
        last = events(response)[-1] if stream else response.json()
        assert response.status_code == (200 if stream else 503)
        assert "is stopping" in (last.get("error") or last["response"]["error"])["message"]
        assert (last.get("type") == "error") == (path == "/v1/messages")
    assert all(stream.closed for stream in router.backend.streams)
    assert metric("baton_requests_total", api="chat", status="499") == hang_ups
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_the_builders_start_and_stop_with_the_server(router):
    other = create_app(router.backend, router.app.state.service.settings)
    await router.server.stop()
    before = set(psutil.Process().children())
    server = http.HttpServer(other, "127.0.0.1", router.port, 0)
    await until(lambda: len(set(psutil.Process().children()) - before) == 2)
    await server.stop()
    assert set(psutil.Process().children()) <= before


async def test_a_grammar_that_could_not_be_built_is_a_503(router):
    router.app.state.service.compiler._limits = CompilerLimits(deadline_seconds=0)
    body = BODIES["/v1/chat/completions"] | {"tools": CHAT_TOOLS}
    response = await router.http.post("/v1/chat/completions", json=body)
    assert (response.status_code, "retry-after" in response.headers) == (503, True)


async def test_a_stalled_upload_counts_while_it_is_read_and_gives_way(router):
    bodies = router.app.state.service.open_requests._bodies
    bodies.max_bytes = 1_000_000
    async with connection(router, post(x="a" * 900_000)[:-1]) as (upload, _):
        await until(lambda: bodies.size > 960_000)
        assert (await router.http.post("/v1/completions", json={"prompt": "a"})).status_code == 200
        assert (await asyncio.wait_for(upload.readline(), 10)).startswith(b"HTTP/1.1 429")


async def test_prompts_and_answers_count_against_the_queues_memory(router):
    router.app.state.service.open_requests._queue.max_bytes = 150_000
    router.backend.answer = lambda _: [9] * 128
    bodies = [{}, {"prompt": "a b " * 4000}, {"logprobs": 20}, {}]
    replies = [
        await router.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 128} | b) for b in bodies
    ]
    assert [reply.status_code for reply in replies] == [200, 429, 429, 200]


async def test_a_request_that_ends_within_the_drain_is_answered(router):
    router.backend.say([Pause(0.1), "a"])
    call = asyncio.create_task(router.http.post("/v1/completions", json={"prompt": "a"}))
    await until(lambda: router.backend.streams)
    await router.server.stop()
    assert (await call).status_code == 200


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nx: ", HEALTH + b"GET /"])
async def test_a_connection_that_brings_no_request_is_closed(router, monkeypatch, sent):
    monkeypatch.setattr(http_connection, "KEEP_ALIVE_SECONDS", 0.1)
    router.backend.say([Pause(0.4), "a"])
    async with connection(router, sent) as (reader, _):
        assert (await router.http.post("/v1/completions", json={"prompt": "a"})).status_code == 200
        assert (await until_closed(reader)).count(b"HTTP/1.1") == sent.count(HEALTH)


async def test_the_longest_idle_connection_makes_room(router, monkeypatch):
    monkeypatch.setattr(http_connection, "MAX_IDLE_CONNECTIONS", 1)
    async with connection(router, b"") as (old, _), connection(router, b"") as (new, writer):
        assert await until_closed(old) == b""
        writer.write(HEALTH)
        assert b"200" in await new.readline()


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /" + b"a" * 70_000,
        b"GET / HTTP/1.1\r\nx: " + b"a" * 70_000,
        b"GET / HTTP/1.1\r\n" + b"x: a\r\n" * 300,
        HEALTH * 100,
    ],
    ids=["path", "header", "headers", "pipelined"],
)
async def test_endless_headers_are_refused(router, sent):
    async with connection(router, sent) as (reader, _):
        assert (await until_closed(reader)).startswith(b"HTTP/1.1 400")


async def test_a_hang_up_reaches_a_request_with_another_pipelined_behind_it(router):
    router.backend.say(["a", Pause()])
    async with connection(router, post(stream=True) + HEALTH):
        await until(lambda: router.backend.streams)
    await until(lambda: router.backend.streams[0].closed, seconds=10)


async def test_a_stream_that_is_never_read_is_ended(router, monkeypatch):
    monkeypatch.setattr(http_connection, "UNREAD_SECONDS", 0.2)
    router.backend.say([*[9] * 50_000, Pause()])
    async with connection(router, post(stream=True, max_tokens=99_999, logprobs=20)):
        await until(lambda: router.backend.streams and router.backend.streams[0].closed, seconds=30)


async def test_tokens_go_straight_to_the_socket_but_wait_while_it_is_full(router, monkeypatch):
    outcomes, write_now = [], http_connection._write_now

    def fill_the_socket_at_the_third(*arguments):
        if len(outcomes) == 2:
            (served,) = router.server._connections
            served.pause_writing()
            asyncio.get_running_loop().call_later(0.1, served.resume_writing)
        outcomes.append(write_now(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(http_connection, "_write_now", fill_the_socket_at_the_third)
    router.backend.say([step for letter in "abcdefgh" for step in (letter, Pause(0.001))])
    response = await router.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert "".join(event["choices"][0]["text"] for event in events(response)) == "abcdefgh"
    assert (outcomes[:3], outcomes[-1]) == ([True, True, False], True)


ECHO = 8 << 20


def echoing():
    """A stream whose first events are more than the sockets hold."""
    return post(b"/v1/responses", prompt=None, input="a", stream=True, metadata={"a": "x" * ECHO})


def blocked(router):
    return any(each.transport.get_write_buffer_size() for each in router.server._connections)


async def test_an_unread_stream_counts_until_its_last_event_is_sent(router):
    opened = router.app.state.service.open_requests
    async with connection(router, echoing()) as (reader, _):
        await reader.readexactly(2 * ECHO + ECHO // 8)
        await until(lambda: blocked(router))
        assert opened._queue.size > 2 * ECHO
        assert all(each.transport.get_write_buffer_size() < 1 << 18 for each in router.server._connections)
    await until(lambda: not opened._queue.size + opened._bodies.size)


async def test_an_ended_stream_holds_only_counted_bytes_and_drops_no_event(router):
    opened = router.app.state.service.open_requests
    router.backend.say([*[[9, Pause(0.001)][n % 2] for n in range(20)], Pause()])
    async with connection(router, echoing().replace(b"HTTP/1.1", b"HTTP/1.1\r\nconnection: close")) as (
        reader,
        _,
    ):
        await until(lambda: blocked(router))
        reply = weakref.ref(next(each for each in gc.get_objects() if type(each) is ResponsesReply))
        gc.disable()
        try:
            await until(opened.end_unread_stream)
            await until(lambda: reply() is None, seconds=5)
        finally:
            gc.enable()
        assert opened._bodies.size > ECHO
        body = re.sub(rb"\r\n[0-9a-f]+\r\n", b"", await until_closed(reader))
    sent = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: ")]
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    assert sent[-1]["type"] == "response.failed"
    assert [len(each["response"]["metadata"]["a"]) for each in sent if "response" in each] == [ECHO] * 3


async def test_an_error_that_there_is_no_room_for_closes_the_connection(router):
    opened = router.app.state.service.open_requests
    async with connection(router, echoing()) as (reader, _):
        await until(lambda: blocked(router))
        opened._bodies.max_bytes = ECHO
        await until(opened.end_unread_stream)
        assert len(await until_closed(reader)) < ECHO


async def test_a_slow_reader_is_not_taken_for_one_that_has_stopped(router):
    """Each write gets through after far less reading than the megabytes that the kernel could hold."""
    loop = asyncio.get_running_loop()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        client.setblocking(False)
        await loop.sock_connect(client, ("127.0.0.1", router.port))
        await loop.sock_sendall(client, echoing())
        await until(lambda: blocked(router))
        (served,) = router.server._connections
        (request,) = router.app.state.service.open_requests._requests
        for _ in range(4):
            await asyncio.sleep(0.05)
            before, unread = (served.active_at, request.events.written_at), 400_000
            while unread:
                unread -= len(await loop.sock_recv(client, unread))
            await until(
                lambda t=before: served.active_at > t[0] and request.events.written_at > t[1], seconds=3
            )


@pytest.mark.parametrize(
    ("module", "limit", "fields", "param"),
    [
        (openai, "MAX_ECHOED_IDS", {"return_token_ids": True}, "return_token_ids"),
        (completion, "MAX_COPIED_IDS", {}, "n"),
        (completion, "MAX_COPIED_GRAMMAR", {"tools": CHAT_TOOLS}, "n"),
    ],
)
async def test_what_each_choice_copies_is_limited(router, monkeypatch, module, limit, fields, param):
    body = {"messages": [{"role": "user", "content": "a b " * 100}], "max_tokens": 1} | fields
    await router.http.post("/v1/chat/completions", json=body)
    (request,) = router.backend.requests
    monkeypatch.setattr(module, limit, 5 * len(request.grammar or request.prompt) // 2, raising=False)
    two, three = [await router.http.post("/v1/chat/completions", json=body | {"n": n}) for n in (2, 3)]
    assert (two.status_code, three.status_code) == (200, 400)
    assert three.json()["error"]["param"] == param


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
async def test_sixty_histories_of_a_million_tokens_fit_the_queue(router, path):
    router.backend.say([Pause()])
    text, queue = "x" * 20_000, router.app.state.service.open_requests._queue
    sent = (
        {"prompt": None, "messages": [{"role": "user", "content": text}]}
        if "chat" in path
        else {"prompt": text}
    )
    async with connection(router, post(path.encode(), **sent)):
        await until(lambda: router.backend.streams)
        prompt = router.backend.requests[0].prompt
        assert sys.getsizeof(prompt) < 5 * len(prompt)
        per_token = (queue.size - (64 << 10) - len(text)) / len(prompt) + 5  # With 5 bytes of text for each.
        assert 60 * 1_000_000 * per_token < 0.4 * queue.max_bytes
