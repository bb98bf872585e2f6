"""The path that a worker reports is the one that the real UCX takes, and its link has a rate."""

import logging
import tempfile

import psutil
import pytest

from tests.support.pattern import node
from transfer.transports import link_rates
from transfer.transports.ucx_paths import PathRecorder, is_tcp

TOKENS = list(range(37))
CMA, TCP = "zero-copy over cma/memory", "software emulation over tcp/lo"
# As UCX's source formats them.
IPC = "zero-copy over cuda_ipc/cuda"
RAILS = "zero-copy over 50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_1:1"
STAGED = "rndv over cuda_copy/cuda, frag host, tcp/lo"


@pytest.mark.parametrize(
    ("asked", "source_tls", "logged", "level"),
    [
        ("auto", "all", f"nixl (same host: {CMA})", logging.INFO),
        ("auto", "^cma", f"grpc (same host, but UCX has only {TCP})", logging.WARNING),
        ("nixl", "^cma", f"nixl (as configured: {TCP})", logging.WARNING),
    ],
)
async def test_the_log_names_the_path_and_auto_avoids_tcp(
    monkeypatch, caplog, capfd, tmp_path, asked, source_tls, logged, level
):
    caplog.set_level(logging.INFO, "transfer")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    async with node(transport=asked) as sink:
        monkeypatch.setenv("UCX_TLS", source_tls)
        # UCX tells of its choice for the first of them only.
        async with node() as first, node() as second:
            for source in first, second:
                await sink.fetch(source.address, TOKENS)
                assert [
                    r.levelno for r in caplog.records if f"{source.address} over {logged}" in r.message
                ] == [level]
            assert sink.metric("baton_tcp_fallbacks_total") == 2 * logged.startswith("grpc")
    assert "ucp_get" not in capfd.readouterr().out
    assert not any(tmp_path.iterdir())


async def test_each_source_has_its_own_path_also_when_it_connects_again(monkeypatch):
    async with node(transport="nixl") as sink, node() as near:
        monkeypatch.setenv("UCX_TLS", "tcp,self")
        async with node() as far:
            shard, peers = sink.shards[0], [source.shards[0].info for source in (near, far)]
            for _ in range(2):
                assert [await shard.connect(peer) for peer in peers] == [CMA, TCP]
                for peer in peers:
                    await shard.disconnect(peer.id)


async def test_pages_are_read_although_ucx_is_told_to_say_nothing(monkeypatch):
    monkeypatch.setenv("UCX_PROTO_INFO", "n")
    async with node() as source, node() as sink:
        await sink.fetch(source.address, TOKENS)
        assert (await sink.handoffs.peer(source.address)).reason == "same host: UCX does not name its path"


def test_recordings_leave_no_file_open():
    recorder, before = PathRecorder(), psutil.Process().num_fds()
    for _ in range(50):
        with recorder.recording():
            pass
    assert psutil.Process().num_fds() <= before


def test_only_a_path_with_no_other_lane_is_tcp():
    assert [path for path in (CMA, TCP, IPC, RAILS, STAGED, f"{IPC} or {TCP}", "") if is_tcp(path)] == [
        TCP,
        STAGED,
    ]


@pytest.mark.parametrize(
    ("paths", "expected"), [([IPC] * 4, 4 * 32e9), ([RAILS] * 4, 75e9), ([TCP], 0), ([""], 0), ([], 0)]
)
def test_a_link_has_the_rate_of_its_hardware(monkeypatch, tmp_path, paths, expected):
    for number, speed in enumerate(("32.0 GT/s PCIe", "16.0 GT/s PCIe", "Unknown")):
        (gpu := tmp_path / f"0000:0{number}:00.0").mkdir()
        (gpu / "max_link_speed").write_text(f"{speed}\n")
        (gpu / "max_link_width").write_text("16\n")
    monkeypatch.setattr(link_rates, "_GPUS", tmp_path)
    monkeypatch.setattr(
        link_rates, "rdma_ports", lambda: {"mlx5_0:1": 50e9, "mlx5_1:1": 25e9, "mlx5_2:1": 1e9}
    )
    assert link_rates.link_rate(paths, gpus=4) == expected
