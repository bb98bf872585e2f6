"""Workers in network namespaces of their own, joined to the test's by a bridge that can cut them off."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from dataclasses import dataclass

from tests.support.network import CLONE_NEWNET, is_isolated

BRIDGE, MAINLAND = "baton0", "192.0.2.1"


@dataclass(frozen=True)
class Island:
    number: int
    """From 2 to 254."""
    mainland_pid: int

    @property
    def address(self):
        return f"192.0.2.{self.number}"

    @property
    def port(self):
        return f"island{self.number}"

    def join(self):
        _ip(f"link set {self.port} master {BRIDGE} up")

    def cut_off(self):
        """Packets vanish, both ways, and neither end is told."""
        _ip(f"link set {self.port} nomaster")


def possible():
    return is_isolated() and os.geteuid() == 0 and shutil.which("ip") is not None


@contextlib.contextmanager
def bridge():
    assert possible(), "the bridge belongs in a namespace that has only loopback"
    # A fixed hardware address, since a bridge would otherwise borrow that of a port that may go.
    _ip(f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge")
    try:
        _ip(f"address add {MAINLAND}/24 dev {BRIDGE}", f"link set {BRIDGE} up")
        yield
    finally:
        _ip(f"link delete {BRIDGE}")


def move_to(island):
    """Call it before the process starts a thread."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    _ip(
        f"link add eth0 type veth peer name {island.port} netns {island.mainland_pid}",
        f"address add {island.address}/24 dev eth0",
        "link set eth0 up",
        "link set lo up",
    )


def remove(island):
    """The kernel would do so too, but in its own time."""
    subprocess.run(["ip", "link", "delete", island.port], capture_output=True, check=False)


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
