"""Real workers are made slow in one way at a time, and the router's line alone must name it."""

import asyncio
import logging
import shlex
from contextlib import asynccontextmanager

import pytest

from orchestrator.operations.samples import Samples
from tests.support.stack import stack
from tests.support.waiting import until
from workers.api.admission import Stage

DELAY = 1.0
TARGETS = {"target_first_token_seconds": DELAY / 2, "target_token_gap_seconds": 10, "probe_seconds": 0}


def ask(baton, caller_id, token=5, **fields):
    body = {"prompt": [token] * 40, "max_tokens": 3, "ignore_eos": True, **fields}
    return asyncio.create_task(
        baton.http.post("/v1/completions", json=body, headers={"x-request-id": caller_id})
    )


@pytest.fixture
def line(caplog):
    """A function that gives the fields of the one line with that caller's id."""
    caplog.set_level(logging.INFO, "orchestrator.api.records.recorder")

    def fields(caller_id):
        (text,) = [message for message in caplog.messages if f" caller_id={caller_id} " in message]
        print(text)
        return dict(word.split("=", 1) for word in shlex.split(text) if "=" in word)

    return fields


@asynccontextmanager
async def warm(model, **settings):
    async with stack(model, **TARGETS | settings) as baton:
        await ask(baton, "warm-up", token=4)
        yield baton


def slow_down(worker, monkeypatch, seconds):
    """Each of its steps."""
    compute = worker._engine._compute

    async def slowly(work):
        await asyncio.sleep(seconds)
        return await compute(work)

    monkeypatch.setattr(worker._engine, "_compute", slowly)


async def test_the_line_accounts_for_a_request_and_the_admin_api_has_the_same(model, line):
    async with stack(model, **TARGETS | {"target_first_token_seconds": 1e-6}) as baton:
        await ask(baton, "first")
        reply = (await ask(baton, "second", prompt=[5] * 80)).json()
        listed = (await baton.http.get("/admin/requests")).json()["requests"]
    fields, usage = line("second"), reply["usage"]
    assert fields["workers"] == f"{baton.prefill.id},{baton.decode.id}"
    counts = [int(fields[name]) for name in ("prompt_tokens", "cached_tokens", "output_tokens", "retries")]
    assert counts == [80, usage["prompt_tokens_details"]["cached_tokens"], 3, 0]
    assert counts[1] > 0
    stages = {stage: float(fields[stage]) for stage in Stage if stage in fields}
    assert stages["prefill"] > 0
    before = sum(stages[stage] for stage in ("prepare", "queue", "prefill", "handoff"))
    assert 0 < before <= float(fields["first_token"]) + 0.003
    assert [each["caller_id"] for each in listed] == ["second", "first"]
    assert (listed[0]["id"], listed[0]["stages"], listed[0]["slow"]) == (reply["id"], stages, fields["slow"])


@pytest.mark.full
@pytest.mark.parametrize("prefill", [0, 1])
async def test_a_full_queue(model, line, monkeypatch, prefill):
    """One of them waits on the worker, and the others in the router."""
    async with warm(model, max_sequences=1, prefill=prefill) as baton:
        slow_down(baton.decode, monkeypatch, 0.02)
        hog = ask(baton, "hog", max_tokens=1500)
        await until(lambda: baton.decode.status().running and not baton.decode.status().waiting)
        waiting = [ask(baton, f"waits-{n}", token=6 + n) for n in range(3)]
        await asyncio.sleep(2 * DELAY)
        gauges = Samples((await baton.http.get("/metrics")).text)
        hog.cancel()
        await asyncio.gather(*waiting)
    assert [line(f"waits-{n}")["slow"] for n in range(3)] == ["queue"] * 3
    assert gauges.total("vllm:num_requests_waiting") + gauges.total("vllm:num_requests_running") == 4
    assert gauges.total("vllm:num_requests_waiting") >= 2
    assert 0 < gauges.total("vllm:kv_cache_usage_perc") < 1


@pytest.mark.full
@pytest.mark.parametrize("prefill", [0, 1])
async def test_a_cold_prompt(model, line, monkeypatch, prefill):
    async with warm(model, prefill=prefill, chunk_tokens=64) as baton:
        slow_down(baton.prefill if prefill else baton.decode, monkeypatch, DELAY / 10)
        await ask(baton, "cold", prompt=[7] * 1000)
    assert (line("cold")["slow"], line("cold")["cached_tokens"]) == ("prefill", "0")


@pytest.mark.full
async def test_a_slow_link(model, line, monkeypatch):
    async with warm(model) as baton:
        shard = baton.prefill._shards[0]
        gather = shard.gather

        async def slowly(*args):
            await asyncio.sleep(DELAY)
            return await gather(*args)

        monkeypatch.setattr(shard, "gather", slowly)
        await ask(baton, "far")
    assert line("far")["slow"] == "handoff"


@pytest.mark.full
async def test_a_failed_handoff(model, line, monkeypatch):
    async with warm(model) as baton:
        monkeypatch.setattr(baton.prefill._engine, "prefill", lambda job: None)
        asking = ask(baton, "unlucky")
        await until(lambda: baton.prefill._handoffs.leases)
        await asyncio.sleep(DELAY)
        await baton.prefill.stop()
        assert (await asking).status_code == 200
    fields = line("unlucky")
    assert (fields["slow"], fields["workers"]) == ("failed_handoff", baton.decode.id)
    assert fields["failures"] == f"the handoff from {baton.prefill.id} failed: unreachable"


@pytest.mark.full
async def test_a_lost_worker(model, line, monkeypatch):
    async with warm(model) as baton:
        slow_down(baton.decode, monkeypatch, 0.05)
        asking = ask(baton, "orphan", max_tokens=40)
        await until(lambda: baton.decode._engine.stats().generated_tokens > 5)
        await baton.decode.stop()
        await asyncio.sleep(DELAY)
        successor = await baton.replace("decode")
        assert (await asking).status_code == 200
    fields = line("orphan")
    assert (fields["slow"], fields["retries"], fields["output_tokens"]) == ("retry", "1", "40")
    assert fields["failures"].startswith(f"{baton.decode.id} failed: ")
    assert {baton.decode.id, successor.id} < set(fields["workers"].split(","))
