import asyncio
import json
import socket
import threading

import pytest

from orchestrator.api.http.sender import EventStream
from orchestrator.chat.deepseek.format import DeepSeekFormat
from tests.support.api import BODIES, HI, events, metric
from tests.support.scripted import Fail, Pause
from tests.support.waiting import wait_for
from workers.api.request import Finish

CHAT = "/v1/chat/completions"
each_api = pytest.mark.parametrize("path", BODIES)


def connect(http, path, body):
    content = json.dumps(body).encode()
    connection = socket.create_connection((http.base_url.host, http.base_url.port))
    connection.sendall(
        b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(content), content)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[Pause()], ["Hm", Pause()]], ids=["queued", "running"])
def test_a_hang_up_closes_every_stream(http, backend, stream, script):
    backend.answer = lambda _: script
    before = metric("baton_requests_total", api="chat", status="499")
    with connect(http, CHAT, {"messages": HI, "n": 2, "stream": stream}):
        wait_for(lambda: len(backend.streams) == 2)
        assert not any(stream.closed for stream in backend.streams)
    wait_for(lambda: metric("baton_requests_total", api="chat", status="499") == before + 1)
    assert all(stream.closed for stream in backend.streams)


def test_one_choices_failure_closes_the_others(http, backend):
    backend.say([Pause()], [Fail(Finish.ERROR, "lost")])
    assert http.post(CHAT, json={"messages": HI, "n": 2}).status_code == 500
    assert all(stream.closed for stream in backend.streams)


@each_api
def test_a_failure_in_mid_stream_is_the_last_event(http, backend, path):
    backend.say(["Hm", Pause(0.01), Fail(Finish.ERROR, "No worker could finish it.")])
    response = http.post(path, json=BODIES[path] | {"stream": True})
    last = events(response)[-1]
    error = last.get("error") or last["response"]["error"]
    assert (response.status_code, error["message"]) == (200, "No worker could finish it.")
    assert (error.get("type") or error["code"]) in ("server_error", "api_error")


async def test_a_reader_that_strips_each_write_loses_no_event_after_a_comment():
    """`vllm bench serve` is one. It sees an event end at a blank line inside a read, or with whole JSON."""
    seen, held = [], b""

    async def send(message):
        nonlocal held
        *ended, held = (held + message.get("body", b"").strip()).split(b"\n\n")
        seen.extend(event for event in ended if not event.startswith(b":"))
        if held.startswith(b"data: "):
            seen.append(held)
            held = b""

    stream = EventStream(send, {})
    await stream.keep_alive()
    stream.add([b"data: 1\n\n"])
    await stream.write(b"data: 2\n\n")
    await stream.keep_alive()
    await stream.keep_alive()
    await stream.write(b"data: 3\n\n")
    assert seen == [b"data: 1", b"data: 2", b"data: 3"]


def test_comments_cover_waits_before_and_between_tokens(http, backend):
    backend.say([Pause(0.7), "one", Pause(0.7), "</think>Yes"])
    text = http.post(CHAT, json={"messages": HI, "stream": True}).text
    before, _, after = text.partition('"one"')
    assert before.startswith(": keep-alive\n\n")
    assert ": keep-alive\n\n" in after


def test_queued_tokens_share_a_write(http, backend):
    backend.say(" word" * 640)
    body = {"prompt": "a", "max_tokens": 640, "stream": True}
    with connect(http, "/v1/completions", body) as connection, connection.makefile("rb") as lines:
        received = list(iter(lines.readline, b"0\r\n"))
    assert sum(line.startswith(b"data: {") for line in received) == 640
    # Each write is one HTTP chunk, with two line ends of its own.
    assert sum(line.endswith(b"\r\n") for line in received) < 64


def test_long_histories_being_encoded_hold_up_no_other_request(http, backend, monkeypatch):
    entered, release, encode = threading.Event(), threading.Event(), DeepSeekFormat.prompt

    def slow_for_long(self, conversation, tenant):
        if len(conversation.messages) > 1:
            entered.set()
            assert release.wait(60)
        return encode(self, conversation, tenant)

    monkeypatch.setattr(DeepSeekFormat, "prompt", slow_for_long)
    connections = [
        connect(http, "/tokenize", {"messages": HI * 2, "padding": " " * 300_000}) for _ in range(3)
    ]
    try:
        assert entered.wait(20)
        assert "Hello" in http.post(CHAT, json={"messages": HI, "stream": True}).text
    finally:
        release.set()
        for connection in connections:
            connection.close()


@pytest.mark.parametrize("size", [1, 200_000])
async def test_writers_take_turns_and_a_cancelled_write_loses_nothing(size):
    room, sent = asyncio.Semaphore(2), []

    async def send(message):
        await room.acquire()
        sent.append(message.get("body", b""))

    stream, parts = EventStream(send, {}), [b"a" * size, b"b", b"c" * 100_000]
    await stream.write(b"0")
    if size > 1:
        room.release()  # For its first slice.
    first, *others = [asyncio.create_task(stream.write(part)) for part in parts]
    await asyncio.sleep(0)
    first.cancel()
    for _ in range(10):
        await asyncio.sleep(0)
        room.release()
    await asyncio.gather(*others)
    assert b"".join(sent) == b"".join([b"0", *parts])
