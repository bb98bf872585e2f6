import asyncio

from orchestrator.operations import inspector as inspector_module
from orchestrator.operations.counts import worker_report
from orchestrator.operations.dashboard import Size
from orchestrator.operations.inspector import Inspector
from orchestrator.operations.reports import Report, Reporter
from tests.support.rayless import FolderStore
from tests.support.stack import stack
from tests.support.tiny_llama import write_tiny_llama
from transfer.rpc.credentials import THIS_PROCESS
from workers.api.client import WorkerClient


async def test_a_worker_that_does_not_answer_is_listed_as_unready_and_keeps_its_totals(tmp_path, monkeypatch):
    async def hang_on_decode(client, metrics=False):
        if client.address == baton.decode.address:
            await asyncio.Event().wait()
        return await status(client, metrics)

    status, slow, store = WorkerClient.status, {}, FolderStore(tmp_path / "reports")
    async with stack(write_tiny_llama(tmp_path)) as baton:
        blank = Report(baton.decode.id, "decode", "r1", "node-7")
        reporter = Reporter(store, lambda: worker_report(blank, baton.decode.status(metrics=True)))
        inspector = Inspector(THIS_PROCESS, reporter.read, lambda: slow)
        inspector.workers = {worker.id: worker.address for worker in (baton.prefill, baton.decode)}
        slow[baton.prefill.id] = "it takes long"
        assert [report.get("slow") for report in await inspector.examine()] == [None, "it takes long"]
        assert (await inspector.overview()).handoffs["committed"] == 2
        monkeypatch.setattr(inspector_module, "_STATUS_SECONDS", 1)
        monkeypatch.setattr(WorkerClient, "status", hang_on_decode)
        overview = await inspector.overview()
    whole = Size(1, 1)._asdict()
    seen = overview.as_json({"pools": {"prefill": whole, "decode": whole}})
    assert seen["pools"] == {"prefill": whole, "decode": Size(1, 0)._asdict()}
    assert [(row["id"], row["host"], row["state"]) for row in seen["unready"]] == [
        (baton.decode.id, "node-7", "unresponsive")
    ]
    assert [(row["state"], row["reason"]) for row in seen["workers"]] == [("slow", "it takes long")]
    assert seen["handoffs"] == {"committed": 2} and seen["moved_bytes"]
