import asyncio

from orchestrator.operations import inspector as inspector_module
from orchestrator.operations.inspector import Inspector
from tests.support.stack import stack
from tests.support.tiny_llama import write_tiny_llama
from transfer.rpc.credentials import THIS_PROCESS
from workers.api.client import WorkerClient


async def test_a_worker_that_does_not_answer_is_listed_as_unready_and_keeps_its_totals(tmp_path, monkeypatch):
    async def routers():
        return b""

    async def hang_on_decode(client, metrics=False):
        if client.address == baton.decode.address:
            await asyncio.Event().wait()
        return await status(client, metrics)

    status, slow = WorkerClient.status, {}
    async with stack(write_tiny_llama(tmp_path)) as baton:
        inspector = Inspector(THIS_PROCESS, routers, lambda: slow)
        inspector.workers = {worker.id: worker.address for worker in (baton.prefill, baton.decode)}
        slow[baton.prefill.id] = "it takes long"
        assert [report.get("slow") for report in await inspector.examine()] == [None, "it takes long"]
        assert (await inspector.overview()).handoffs["committed"] == 2
        monkeypatch.setattr(inspector_module, "_STATUS_SECONDS", 1)
        monkeypatch.setattr(WorkerClient, "status", hang_on_decode)
        overview = await inspector.overview()
    whole = {"target": 1, "ready": 1}
    seen = overview.as_json({"pools": {"prefill": whole, "decode": whole}})
    assert seen["pools"] == {"prefill": whole, "decode": {"target": 1, "ready": 0}}
    assert [(row["id"], row["role"], row["state"]) for row in seen["unready"]] == [
        (baton.decode.id, "decode", "unresponsive")
    ]
    assert [(row["state"], row["reason"]) for row in seen["workers"]] == [("slow", "it takes long")]
    assert seen["handoffs"] == {"committed": 2} and seen["moved_bytes"]
