"""What routers and operators hear of a worker's tiers."""

import shutil

import pytest

from orchestrator.operations.samples import Samples
from orchestrator.routing.short_hashes import short_hashes
from protos import worker_pb2 as pb
from protos.worker_pb2_grpc import WorkerStub
from tests.support.stack import stack
from tests.support.tier_stores import PLAIN, SLIDING, disk_store, keys_of, save
from tests.support.tiered import flush
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import until
from transfer.rpc.channels import GRPC, dial
from transfer.rpc.credentials import THIS_PROCESS
from workers.api.client import WorkerClient
from workers.server.tier_reports import TierReports


@pytest.fixture
def announced():
    """Gives a function for the lengths of a prompt of ones that a store's worker now names."""
    reports = TierReports()

    def follow(store):
        reports.start([store])
        reports.stop()
        lengths = {short_hash: length for length, short_hash in short_hashes([1] * 20_000, b"")}

        def named():
            store.survey()
            return sorted(lengths[each] for each in reports.events({"disk": 0})["disk"].stored)

        return named

    return follow


def test_a_worker_names_what_others_write_and_remove(tmp_path, announced):
    other = disk_store(tmp_path, 2**26)
    save(other, keys_of((1, 13)))
    named = announced(disk_store(tmp_path, 2**26))
    assert named() == [64, 128, 192]
    save(other, keys_of((1, 1010)))
    assert named()[-4:] == [13312, 14336, 15360, 16128] and len(named()) < 50
    disk_store(tmp_path, 20_000).survey()
    assert named() == [64, 128, 192]
    shutil.rmtree(tmp_path)
    assert named() == []


def test_with_sliding_planes_it_names_only_what_has_a_window(tmp_path, announced):
    named = announced(store := disk_store(tmp_path, shape=SLIDING))
    for blocks in (3, 7):
        save(store, keys_of((1, blocks), tokens=256))
    save(disk_store(tmp_path, shape=PLAIN), keys_of((1, 20)))
    assert named() == [768, 1792]


async def test_a_restarted_server_shows_its_tiers_and_tells_only_routers_that_ask(tmp_path):
    model, body = write_tiny_llama(tmp_path / "model"), {"prompt": [5] * 200, "max_tokens": 1}
    tiers = {"host_cache_gib": 0.25, "disk_cache_dir": str(tmp_path / "cache"), "disk_cache_gib": 0.5}
    async with stack(model, prefill=0, **tiers) as baton:
        await baton.http.post("/v1/completions", json=body)
        await flush(baton.decode)
    async with stack(model, prefill=0, **tiers) as baton:
        await until(lambda: baton.decode.status(tier_cursors={"disk": 0}).tier_events["disk"].stored)
        client = WorkerClient(baton.decode.address)
        first, second = await client.status(), await client.status()
        await client.close()
        assert [len(each.tier_events["disk"].stored) for each in (first, second)] == [3, 0]

        channel, stub = dial(WorkerStub, baton.decode.address, THIS_PROCESS, GRPC)
        to_an_older_router = await stub.Status(pb.StatusRequest(cache_cursor=0))
        await channel.close()
        assert not to_an_older_router.tier_events and not to_an_older_router.cache.stored

        await baton.http.post("/v1/completions", json=body)
        (worker,) = (await baton.http.get("/status")).json()["workers"]
        samples = Samples((await baton.http.get("/metrics")).text)
    host, disk = worker["tiers"]
    assert (host["name"], host["limit_bytes"], host["hit_rate"]) == ("host", 2**28, 0)
    assert (disk["name"], disk["limit_bytes"], disk["hit_rate"]) == ("disk", 2**29, 1)
    assert samples.total("baton_tier_hit_tokens_total", tier="disk") == disk["loaded_tokens"] == 192
    assert samples.total("baton_tier_bytes", tier="disk") == disk["used_bytes"] > 0
