"""NIXL asks nobody for a token and encrypts nothing, so it reaches no further than the settings need."""

import json
import subprocess
import sys

import pytest

from tests.chaos import islands
from tests.support.paths import ROOT
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.credentials import Credentials, Tls
from transfer.transports import ucx_devices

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
    host = (
        "ip link add eth0 type veth peer name eth1 && ip address add 192.0.2.2/24 dev eth0 && "
        'for link in lo eth0 eth1; do ip link set $link up; done && exec "$@"'
    )
    command = ["unshare", "--net", "sh", "-c", host, "sh", sys.executable, "-c", LISTENERS]
    *auto, (_, forced) = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    assert auto == [[True, ["127.0.0.1"]]] * 3
    assert "192.0.2.2" in forced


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
def test_auto_takes_rdma_as_the_operator_allows_and_never_beside_tls(monkeypatch, settings, wanted, expected):
    monkeypatch.setattr(ucx_devices, "rdma_ports", lambda: PORTS)
    environ = {"UCX_NET_DEVICES": wanted} if wanted else {}
    rdma = ucx_devices.choose_devices(HandoffSettings(**{"host": "192.0.2.2", **settings}), environ)
    assert environ == {"UCX_NET_DEVICES": ",".join([*expected, "lo"])}
    assert rdma == bool(expected)
