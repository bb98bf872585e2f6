import logging
import shlex
import time

import pytest

from orchestrator.api.records.recent import KEPT, KEPT_SECONDS, RecentRequests
from orchestrator.api.records.record import RequestRecord, slowest_stage
from orchestrator.cluster.recent_requests import RecentRequestsExchange
from orchestrator.operations.samples import Samples
from orchestrator.routing.backend import Load
from tests.support.api import BODIES
from tests.support.scripted import Fail
from tests.support.waiting import wait_for
from workers.api.request import Finish


def record(id, at=0, status=200, **fields):
    blank = {"caller_id": "", "key": "", "api": "chat", "seconds": 1, "error": "", "stages": {}}
    return RequestRecord(id=id, status=status, ended_at=time.time() + at, **blank | fields)


@pytest.mark.parametrize(
    ("stages", "slow"),
    [
        ({"queue": 1.9, "decode": 5}, ""),
        ({"queue": 1.2, "prefill": 0.9, "decode": 5}, "queue"),
        ({"queue": 1.2, "decode": 7}, "decode"),
    ],
)
def test_a_long_answer_at_the_target_pace_is_no_delay(stages, slow):
    assert slowest_stage(stages, tokens=100, first_token=2, token_gap=0.05) == slow


@pytest.mark.parametrize("text", ["a slow=queue", 'a" b', "a\nforged 200", "\x1b[2J", "é\x85"])
def test_a_callers_id_stays_one_field_of_one_line(text):
    line = record("r", caller_id=text).line()
    assert line.isascii()
    assert line.isprintable()
    assert len(shlex.split(line)) == len(shlex.split(record("r").line())) + 1


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_request_is_logged_and_listed_without_its_text(http, backend, caplog, path, stream):
    caplog.set_level(logging.INFO, "orchestrator.api.records.recorder")
    backend.say(["private", Fail(Finish.ERROR, "out of order")])
    headers = {"x-client-request-id": "x" * 200}
    id = http.post(path, json=BODIES[path] | {"stream": stream}, headers=headers).headers["x-request-id"]
    wait_for(lambda: http.get("/admin/requests").json()["requests"][0]["id"] == id)
    listed = http.get("/admin/requests")
    expected = {"status": 500, "error": "out of order", "caller_id": "x" * 128, "output_tokens": 1}
    assert expected.items() <= listed.json()["requests"][0].items()
    assert f'caller_id={"x" * 128} error="out of order" first_token=' in caplog.text
    assert "private" not in listed.text + caplog.text


def test_a_refusal_that_quotes_the_request_is_kept_as_its_code(http):
    assert "private" in http.post("/v1/completions", json={"model": "private", "prompt": "Hi"}).text
    listed = http.get("/admin/requests")
    assert listed.json()["requests"][0]["error"] == "model_not_found"
    assert "private" not in listed.text


def test_a_flood_of_refusals_pushes_out_no_slow_or_failed_request():
    recent = RecentRequests()
    for each in (record("slow", 1, slow="queue"), record("failed", 2, 500, error="x"), record("fine", 3)):
        recent.note(each)
    for n in range(10 * KEPT):
        recent.note(record("refused", 4 + n, 429, error="x"))
    assert [each.id for each in recent.of_all_routers()] == ["refused"] * KEPT + ["failed", "slow"]


async def test_each_router_lists_the_requests_of_all_for_an_hour():
    class Store(dict):
        put, delete = dict.__setitem__, dict.__delitem__

    store, recent = Store(), {name: RecentRequests() for name in "abc"}
    exchanges = [RecentRequestsExchange(name, store, each) for name, each in recent.items()]
    for at, name in enumerate("aba"):
        recent[name].note(record(f"{name}{at}", at, slow="queue"))
    recent["c"].note(record("old", -KEPT_SECONDS, slow="queue"))
    for exchange in exchanges * 2:
        await exchange.exchange()
    for each in recent.values():
        assert [found.id for found in each.of_all_routers()] == ["a2", "b1", "a0"]
    assert list(store) == ["a", "b"]


def test_each_of_the_gateways_gauges_has_one_sample(http, backend):
    backend.load = Load(running=3, waiting=2, cache_use=0.25)
    samples = Samples(http.get("/metrics").text)
    assert [(each.name, each.value) for each in samples.all if each.name.startswith("vllm:")] == [
        ("vllm:num_requests_waiting", 2 + samples.total("baton_requests_queued")),
        ("vllm:num_requests_running", 3),
        ("vllm:kv_cache_usage_perc", 0.25),
    ]
