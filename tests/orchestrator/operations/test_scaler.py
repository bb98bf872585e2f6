import asyncio
import socket
from collections import Counter

import httpx
import pytest
from fastapi import FastAPI

from orchestrator.api.app import _refuse
from orchestrator.api.errors import ApiError
from orchestrator.cluster.scaling import make_scaler
from orchestrator.config.errors import InvalidRequest
from orchestrator.config.settings import Config
from orchestrator.operations.dashboard import Size
from orchestrator.operations.inspector import Inspector
from orchestrator.operations.overview import Overview, Total
from orchestrator.operations.planner import TICKS_TO_GROW, Targets
from orchestrator.operations.reports import Reading, Report
from orchestrator.operations.routes import add_routes
from orchestrator.operations.scaler import Scaler
from transfer.rpc.credentials import THIS_PROCESS


class Head:
    """A dashboard whose workers start at once, and the notes."""

    def __init__(self, **pools):
        self.pools, self.notes = pools, {}

    async def sizes(self):
        return {role: Size(size, size) for role, size in self.pools.items()}

    async def scale(self, role, workers):
        self.pools[role] = workers

    async def get(self, key):
        return self.notes.get(key)

    async def put(self, key, value):
        self.notes[key] = value


def scaler_of(head):
    return Scaler(head, head, Targets(2, 0.05, budget=20))


def overview(token_gap):
    return Overview([], Total(0, 0), token_gap, Counter(), Counter(), queued=Counter(decode=50))


async def overload(scaler):
    """Tokens come three times as slowly as the target, for just long enough."""
    for tick in range(TICKS_TO_GROW + 1):
        await scaler.tick(overview(Total(15.0 * tick, 100 * tick)))


async def test_a_queue_that_stands_still_grows_its_pool():
    head = Head(prefill=1, decode=1)
    scaler = scaler_of(head)
    for _ in range(TICKS_TO_GROW + 1):
        await scaler.tick(overview(Total(0, 0)))
    assert head.pools == {"prefill": 1, "decode": 2}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prefill": 0, "engine": "vllm", "vllm_options": {"enable_sleep_mode": True}}, "enable_sleep_mode"),
        ({}, "need 3 GPUs .* but Ray finds 2"),
    ],
)
async def test_sizes_that_cannot_be_are_refused_by_name(monkeypatch, settings, cause):
    head = Head(decode=1)
    monkeypatch.setattr("orchestrator.cluster.scaling.Dashboard", lambda *_: head)
    monkeypatch.setattr("ray.cluster_resources", lambda: {"GPU": 2})
    scaler = make_scaler(Config(**settings), "baton", {"prefill": 1, "decode": 1}, one_host=True)
    with pytest.raises(InvalidRequest, match=cause):
        await scaler.scale({"prefill": 2})
    assert head.pools == {"decode": 1}


@pytest.mark.parametrize("way", ["router", "dashboard"])
async def test_a_manual_change_holds_until_it_is_released(way):
    head = Head(prefill=1, decode=1)
    await overload(scaler_of(head))
    assert head.pools == {"prefill": 1, "decode": 2}
    await (scaler_of(head).scale({"decode": 3}) if way == "router" else head.scale("decode", 3))
    await overload(scaler_of(head))
    assert head.pools["decode"] == 3
    assert (await scaler_of(head).state())["planner"] == "held"
    await scaler_of(head).release()
    await overload(scaler_of(head))
    assert head.pools["decode"] == 6


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"decode": 0}, "at least 1"),
        ({"decode": 10**9}, "at most"),
        ({"decode": True}, "integer"),
        ({"decoed": 2}, "`decoed` is not a pool"),
        ({}, "either"),
        ({"decode": 2, "release": True}, "either"),
        ({"decode": 2, "prefill": 1}, "no prefill pool"),
    ],
)
async def test_a_bad_request_is_named_and_changes_nothing(body, cause):
    head, app = Head(decode=1), FastAPI(exception_handlers={ApiError: _refuse})
    add_routes(app, "model", None, scaler_of(head))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        reply = await http.post("/admin/scale", json=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert (head.pools, head.notes) == ({"decode": 1}, {})


async def test_no_prefill_workers_can_be_asked_of_a_server_without_that_pool():
    head = Head(decode=1)
    await scaler_of(head).scale({"prefill": 0, "decode": 2})
    assert head.pools == {"decode": 2}


async def test_the_overview_says_whose_latency_totals_it_has():
    async def read():
        totals = {"first_token_microseconds": 3_000_000, "first_token 90": 2}
        return Reading({"a": Report("a", "router", totals=totals)}, ages={"a": 0})

    app = FastAPI()
    add_routes(app, "model", Inspector(THIS_PROCESS, read), scaler_of(Head(decode=1)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        seen = (await http.get("/admin/overview")).json()
    assert (seen["host"], seen["first_token"]) == (socket.gethostname(), {"seconds": 3, "tokens": 2})


async def test_a_worker_that_serve_counts_is_not_ready_unless_it_answers():
    app = FastAPI()
    add_routes(app, "model", Inspector(THIS_PROCESS), scaler_of(Head(decode=1)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        replies = await http.get("/admin/overview"), await http.post("/admin/scale", json={"decode": 1})
    assert [reply.json()["pools"] for reply in replies] == [{"decode": Size(1, 0)._asdict()}] * 2


async def test_a_slow_dashboard_holds_up_only_those_who_ask_to_wait(monkeypatch):
    head, app = Head(decode=1), FastAPI()
    head.sizes = lambda: asyncio.sleep(0.1, {"decode": Size(1, 1)})
    monkeypatch.setattr("orchestrator.operations.routes._SIZES_SECONDS", 0.01)
    add_routes(app, "model", Inspector(THIS_PROCESS), scaler_of(head))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
        first, second, waited, later = [
            (await http.get(f"/admin/overview{query}")).json() for query in ("", "", "?wait", "")
        ]
    assert "has not answered" in first["scaling_error"] and "pools" in waited
    assert first["scaling_error_since"] == second["scaling_error_since"] < later["scaling_error_since"]


async def test_decode_workers_that_need_a_handoff_keep_a_prefill_worker():
    head = Head(prefill=1, decode=1)
    scaler = Scaler(head, head, None, needs_prefill=True)
    before = await head.sizes()
    with pytest.raises(InvalidRequest, match="keep a prefill worker"):
        await scaler.scale({"prefill": 0, "decode": 3})
    assert await head.sizes() == before
