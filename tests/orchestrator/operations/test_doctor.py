import os
import subprocess
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import pytest
import typer

from orchestrator.cli import doctor
from orchestrator.cli.remote import NoServer
from orchestrator.operations import findings
from orchestrator.operations.dashboard import Size
from orchestrator.operations.inspector import Inspector
from tests.support.stack import stack
from tests.support.tiny_llama import write_tiny_llama
from transfer.rpc.credentials import THIS_PROCESS
from workers.server.disks import examine_disks
from workers.server.machine import try_nixl

HEALTHY = {
    "gpus": ["H100"],
    "gpu_devices": True,
    "nixl_problem": "",
    "rdma": True,
    "can_lock_memory": True,
    "shared_memory_bytes": 16 * 2**30,
}
PAIR = {"source": "p", "error": "", "transport": "nixl", "fallback": False, "bytes": 1e8, "seconds": 0.01}
READS = {"read_bytes": 1e8, "read_seconds": 0.1, "seconds": 0.11}


@pytest.mark.parametrize(
    ("machine", "pair", "advice"),
    [
        ({}, {}, None),
        ({"gpus": []}, {}, "CUDA build of torch"),
        ({"nixl_problem": "no plugin"}, {}, "Reinstall nixl"),
        ({"can_lock_memory": False}, {}, "IPC_LOCK"),
        ({"shared_memory_bytes": 64 * 2**20}, {}, "Mount 16 GiB"),
        ({}, {"transport": "grpc", "fallback": True}, "one pod"),
        ({}, {"seconds": 10}, "UCX_NET_DEVICES"),
        ({}, {"nixl_over_tcp": True, "reason": "as configured: over tcp/lo"}, "tcp/lo). NIXL has no direct"),
        ({}, READS | {"link_bytes_a_second": 64e9}, "1.00 GB/s, on a link of 64.00 GB/s. That is slow"),
        ({}, READS | {"link_bytes_a_second": 3e9}, None),
        ({}, READS | {"link_bytes_a_second": 64e9, "read_bytes": 1e6}, None),
        ({}, {"bytes": 1e4}, None),
        ({}, {"bytes": 1e6, "seconds": 1}, "1.0 MB/s. That is slow"),
        ({}, {"error": "mismatch: dtype"}, "same model"),
    ],
)
def test_each_problem_comes_with_its_fix(machine, pair, advice):
    found = findings.of_workers([{"id": "d", "machine": HEALTHY | machine, "pairs": [PAIR | pair]}])
    problems = [finding.text for finding in found if finding.level != "ok"]
    assert [advice in text for text in problems] == ([True] if advice else [])


def test_a_small_handoff_is_judged_beside_the_other_pairs():
    pairs = [PAIR | {"source": f"p{n}", "bytes": 1e6, "seconds": s} for n, s in enumerate((0.004, 0.02, 0.2))]
    found = findings.of_workers([{"id": "d", "machine": HEALTHY, "pairs": pairs}])
    assert [finding.subject for finding in found if finding.level != "ok"] == ["p2 -> d"]


def test_a_worker_that_the_router_finds_slow_is_named():
    found = findings.of_workers([{"id": "d", "machine": HEALTHY, "pairs": [], "slow": "it takes long"}])
    assert ["it takes long" in finding.text for finding in found if finding.level != "ok"] == [True]


def test_a_wrong_worker_is_reported_after_it_has_been_replaced():
    workers = [{"id": "d", "machine": HEALTHY, "pairs": []}]
    found = findings.of_checkup({"workers": workers, "saw_wrong_workers": True})
    assert ["computing wrongly" in finding.text for finding in found if finding.level != "ok"] == [True]


@pytest.mark.parametrize(
    ("size", "level", "text"),
    [
        (Size(2, 2), "ok", "2 of 2 ready."),
        (Size(2, 1, starting=1, unplaced=1), "warning", "1 waiting for a node"),
        (Size(2, 1, failure="No space left"), "fault", "failed to start (No space left)"),
        (Size(1, 0), "fault", "0 of 1 ready"),
    ],
)
def test_a_pool_that_lacks_workers_is_named(size, level, text):
    found = next(findings.of_checkup({"workers": [], "pools": {"decode": size._asdict()}}))
    assert (found.level, found.subject, text in found.text) == (level, "decode pool", True)


@pytest.mark.skipif(os.geteuid(), reason="needs root, to mount a small disk")
@pytest.mark.parametrize(
    ("variable", "options", "level", "text"),
    [
        ("TMPDIR", "size=1m", "fault", "1 MiB free, for temporary files, Ray's logs. No new worker"),
        ("VLLM_CACHE_ROOT", "size=9g,nr_inodes=1", "fault", "no inodes free, for compiled kernels"),
        ("HF_HOME", "size=1m", "warning", "for downloads"),
        ("HF_HOME", "size=9g", "ok", "9.0 GiB free"),
    ],
)
def test_a_full_disk_is_named(tmp_path, variable, options, level, text):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", tmp_path]).returncode:
        pytest.skip("cannot mount a small disk")
    try:
        disks = [asdict(disk) for disk in examine_disks({variable: str(tmp_path / "not" / "made")})]
    finally:
        subprocess.run(["umount", tmp_path], check=True)
    (found,) = [f for f in findings.of_machine("d", HEALTHY | {"disks": disks}) if str(tmp_path) in f.text]
    assert (found.level, text in found.text) == (level, True)


def test_a_real_nixl_is_tried(monkeypatch):
    assert try_nixl() == ""
    monkeypatch.setenv("UCX_TLS", "no_such_transport")
    assert try_nixl()


@pytest.mark.parametrize(("folder", "file"), [(0o755, 0o644), (0o1777, None), (0o755, 0o666)])
def test_nixl_is_not_tried_where_another_user_could_write_its_settings(tmp_path, monkeypatch, folder, file):
    def call(*arguments):
        raise NoServer("no server")

    if file:
        (tmp_path / "ucx.conf").touch()
        (tmp_path / "ucx.conf").chmod(file)
    tmp_path.chmod(folder)
    tried_in = []
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(doctor, "call", call)
    monkeypatch.setattr("workers.server.machine.try_nixl", lambda: tried_in.append(Path.cwd()) or "")
    with suppress(typer.Exit):  # The machine may have faults of its own.
        doctor.doctor()
    assert tried_in == [tmp_path if file == 0o644 else Path("/")]


async def test_a_checkup_times_real_handoffs_and_leaves_no_page_held(tmp_path):
    async with stack(write_tiny_llama(tmp_path), transport="auto") as baton:
        inspector = Inspector(THIS_PROCESS)
        inspector.workers = {worker.id: worker.address for worker in (baton.prefill, baton.decode)}
        decode, prefill = await inspector.examine()
        overview = await inspector.overview()
    (pair,) = decode["pairs"]
    assert (pair["source"], pair["transport"], pair["error"], prefill["pairs"]) == (
        prefill["id"],
        "nixl",
        "",
        [],
    )
    assert (pair["reason"], pair["read_bytes"]) == ("same host: zero-copy over cma/memory", pair["bytes"])
    assert 0 < pair["read_seconds"] < pair["seconds"] and pair["link_bytes_a_second"] > 0
    assert (overview.handoffs["committed"], overview.moved_bytes["nixl"]) == (2, 2 * pair["bytes"])
    assert "temporary files" in decode["machine"]["disks"][0]["uses"]
    assert (overview.idle("prefill"), overview.idle("decode")) == (1, 1)
    assert "baton_prompt_tokens_total" in overview.workers[0].metrics
    assert [(w.pages.live, w.pages.pinned) for w in overview.workers] == [(0, 0), (0, 0)]
    assert "fault" not in {finding.level for finding in findings.of_workers([decode, prefill])}
