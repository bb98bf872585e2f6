"""Probes on real workers, behind the real dispatcher."""

import logging
import math

import pytest

from orchestrator.operations import findings
from orchestrator.operations.inspector import Inspector
from orchestrator.operations.samples import Samples
from tests.support.deepseek import write_variant
from tests.support.engines import random_tokens, request
from tests.support.pools import metric, pools
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import until
from tests.support.weights import change_weights
from transfer.rpc.credentials import THIS_PROCESS
from workers.api.work import Work
from workers.engines.registry import load_engine
from workers.server.probing import runner

OFTEN = 0.1


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def probes(worker, check, outcome):
    return metric(worker, "baton_probes_total", check=check, outcome=outcome)


async def unready(router):
    return {row["id"]: row["reason"] for row in (await router.status())["unready"]}


async def found_wrong(cluster, worker):
    await until(lambda: cluster.router._workers[worker.id].status is None, f"{worker.id} to leave", 30)
    return (await unready(cluster.router))[worker.id]


async def test_probes_leave_no_trace_in_counts_caches_or_logs(tmp_path, caplog):
    v4 = write_variant("v4-odd-ratios", tmp_path)
    async with pools(v4, prefill=1, decode=1, probe_seconds=OFTEN) as cluster:
        caplog.set_level(logging.INFO)
        caplog.clear()

        def probed():
            for status in (worker.status(cache_cursor=0) for worker in cluster.workers):
                assert (status.running, status.waiting, status.pages.cached) == (0, 0, 0)
                assert (status.work, list(status.cache.stored)) == (Work(), [])
            return all(probes(cluster.workers[1], check, "same") for check in ("handoff", "peers"))

        await until(probed, period=0.02)
        samples = Samples(*(worker.status(metrics=True).metrics for worker in cluster.workers)).all
        counted = {each.name for each in samples if each.value and not each.name.endswith("_created")}
        assert counted == {"baton_probes_total", "baton_pages"}
        (connected,) = caplog.messages
        assert "pulls from" in connected


async def test_pages_from_a_wrong_source_are_never_hit_again_even_through_a_new_router(llama):
    async with pools(llama, prefill=1, decode=1, probe_seconds=OFTEN) as cluster:
        (source, sink), prompt = cluster.workers, random_tokens(100)
        right = await cluster.generate(request(prompt, salt=b"before"))
        await source._prober.stop()  # Or it might leave before it has handed any page over.
        change_weights(source._engine)
        assert (await cluster.generate(request(prompt))).bits != right.bits
        source._prober.start()
        assert "computes wrongly" in await found_wrong(cluster, source)
        assert (await cluster.generate(request(prompt))).bits == right.bits

        await until(lambda: sink.status().cache_epoch)
        await cluster.remove(source)
        cluster.router = cluster.new_router()
        await cluster.announce()
        again = await cluster.generate(request(prompt))
        assert (again.bits, again.cached_tokens) == (right.bits, 96)


async def test_a_worker_that_starts_wrong_is_outvoted_and_the_others_stay(llama, monkeypatch):
    def load_wrongly(config):
        engine, shards = load_engine(config)
        change_weights(engine)
        return engine, shards

    async with pools(llama, prefill=1, decode=1, probe_seconds=OFTEN) as cluster:
        monkeypatch.setattr("workers.server.worker.load_engine", load_wrongly)
        wrong = await cluster.add("decode")
        assert "agree" in await found_wrong(cluster, wrong)
        assert list(await unready(cluster.router)) == [wrong.id]
        wrong.check_health()  # Its restart waits until every router has had time to hear why.


async def test_where_rounding_is_not_measured_doctor_warns_and_only_nan_takes_a_worker_out(llama):
    async def doctor():
        inspector = Inspector(THIS_PROCESS)
        inspector.workers = {worker.id: worker.address}
        found = findings.of_workers(await inspector.examine())
        return [finding.level for finding in found if "probes" in finding.text]

    async with pools(llama, decode=1, probe_seconds=OFTEN, dtype="float16") as cluster:
        (worker,) = cluster.workers
        assert await doctor() == []
        change_weights(worker._engine, -8)
        await until(lambda: probes(worker, "own", "different") > 12)
        assert await doctor() == ["warning"]
        change_weights(worker._engine, math.nan)
        await found_wrong(cluster, worker)
        assert await doctor() == ["fault", "warning"]


async def test_a_probe_that_finds_no_room_takes_nobody_out_and_keeps_no_page(llama, monkeypatch):
    async with pools(llama, decode=1, probe_seconds=OFTEN, max_sequences=1) as cluster:
        (worker,) = cluster.workers
        held = await worker._engine.reserve(request(random_tokens(10)))
        with monkeypatch.context() as patch:
            patch.setattr(runner, "DEADLINE_SECONDS", 0.01)
            await until(lambda: probes(worker, "own", "unanswered") > 4)
        worker._engine.release(held)
        before = probes(worker, "own", "same")
        await until(lambda: probes(worker, "own", "same") > before)
        assert worker.status().healthy
        await cluster.wait_idle()
