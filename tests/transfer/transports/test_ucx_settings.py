"""NIXL asks nobody for a token and encrypts nothing, so it reaches no further than the settings need."""

import json
import subprocess
import sys
from importlib.metadata import files

import pytest
import torch

from tests.chaos import islands
from tests.support.paths import ROOT
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.rpc import host
from transfer.rpc.credentials import Credentials, Tls
from transfer.transports import ucx_settings
from transfer.transports.shard import LocalShard

PORTS = ["mlx5_0:1", "mlx5_1:1", "mlx5_10:1"]
TLS = {"credentials": Credentials("token", Tls(b"", b"", b""))}
LISTENERS = """
import json, os, psutil, torch
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import LocalShard

layout = Layout((Plane("kv", Role.OTHER, page_tokens=1, page_bytes=4096, format="zeros"),))
shards, found = [], []
for transport, devices in ("auto", None), ("auto", "all"), ("auto", "eth0"), ("nixl", None):
    os.environ.pop("UCX_NET_DEVICES", None)
    os.environ.update({"UCX_NET_DEVICES": devices} if devices else {})
    store = PageStore.allocate(layout, {"kv": 1}, torch.device("cpu"))
    shards.append(LocalShard(store, HandoffSettings(host="192.0.2.2", transport=transport)))
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    found.append([shards[-1].info.nixl is not None, sorted(listening)])
print(json.dumps(found), flush=True)
os._exit(0)
"""


@pytest.mark.skipif(not islands.possible(), reason="needs root and iproute2, to make a host of its own")
def test_the_tcp_port_faces_the_network_only_when_nixl_is_forced():
    set_up = (
        "ip link add eth0 type veth peer name eth1 && ip address add 192.0.2.2/24 dev eth0 && "
        'for link in lo eth0 eth1; do ip link set $link up; done && exec "$@"'
    )
    command = ["unshare", "--net", "sh", "-c", set_up, "sh", sys.executable, "-c", LISTENERS]
    *auto, (_, forced) = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    assert auto == [[True, ["127.0.0.1"]]] * 3
    assert "192.0.2.2" in forced


@pytest.fixture
def fabric(monkeypatch, tmp_path):
    """The kernel's view of `PORTS`, and of one that has no cable."""
    for name in [*PORTS, "mlx5_2:1"]:
        (port := tmp_path / name.replace(":", "/ports/")).mkdir(parents=True)
        (port / "state").write_text("4: ACTIVE\n" if name in PORTS else "1: DOWN\n")
        (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    monkeypatch.setattr(host, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(host, "has_rdma", lambda: True)
    assert host.rdma_ports() == dict.fromkeys(PORTS, 50e9)


@pytest.mark.parametrize(
    ("settings", "wanted", "expected"),
    [
        ({}, None, PORTS),
        ({}, "all", PORTS),
        ({}, "mlx5_1:1, eth0", ["mlx5_1:1"]),
        ({}, "mlx5_1", ["mlx5_1:1"]),
        ({}, "^mlx5_1:1,eth0", ["mlx5_0:1", "mlx5_10:1"]),
        ({}, "eth0", []),
        (TLS, None, []),
        (TLS, "all", []),
        ({"host": "127.0.0.1"}, None, []),
        ({"host": "127.0.0.1"}, "mlx5_0:1", ["mlx5_0:1"]),
    ],
)
def test_auto_takes_rdma_as_the_operator_allows_and_never_beside_tls(fabric, settings, wanted, expected):
    environ = {"UCX_NET_DEVICES": wanted} if wanted else {}
    rdma = ucx_settings.set_up_ucx(HandoffSettings(**{"host": "192.0.2.2", **settings}), False, environ)
    assert environ == {"UCX_NET_DEVICES": ",".join([*expected, "lo"]), "UCX_RCACHE_MAX_UNRELEASED": "1024"}
    assert rdma == bool(expected)


@pytest.mark.parametrize(
    ("settings", "can_lock", "expected"),
    [({}, True, PORTS), ({"transport": "nixl"}, True, PORTS), ({}, False, []), (TLS, True, [])],
)
def test_a_local_servers_gpus_get_rdma_and_tcp_stays_on_loopback(
    fabric, monkeypatch, settings, can_lock, expected
):
    monkeypatch.setattr(ucx_settings, "can_lock_memory", lambda: can_lock)
    environ = {}
    for _ in range(2):  # A rank may start several agents.
        assert ucx_settings.set_up_ucx(HandoffSettings(**settings), True, environ) == bool(expected)
        assert environ == {
            "UCX_NET_DEVICES": ",".join([*expected, "lo"]),
            "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
            "UCX_CUDA_IPC_CACHE": "n",
            "UCX_RCACHE_MAX_UNRELEASED": "1024",
        }


def test_the_operators_variables_stand():
    environ = {"UCX_CUDA_IPC_CACHE": "y"}
    ucx_settings.set_up_ucx(HandoffSettings(), True, environ)
    assert environ["UCX_CUDA_IPC_CACHE"] == "y"


def test_ucx_reads_the_defaults_although_nixl_is_imported_first(monkeypatch):
    """It passes over a name that it does not know, but refuses a known one's bad value."""
    store = PageStore.allocate(Layout((Plane("kv", Role.KV, 1, 4096, ""),)), {"kv": 1}, torch.device("cpu"))
    LocalShard(store, settings := HandoffSettings(transport="nixl")).close()
    for name in ucx_settings.DEFAULTS:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="NIXL did not start"):
            patch.setenv(name, "nonsense")
            LocalShard(store, settings)


def test_the_installed_ucx_has_the_gpu_variables():
    """Its CUDA module does not load without a driver, and UCX passes over a name that it does not know."""
    (module,) = (file for file in files("nixl-cu12") if file.name.startswith("libuct_cuda.so"))
    code = module.read_binary()
    for name in ucx_settings.GPU_DEFAULTS:
        assert name.removeprefix("UCX_CUDA_IPC_").encode() + b"\0" in code
