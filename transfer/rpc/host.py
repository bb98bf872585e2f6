"""Which paths this process has to others. Needs no NIXL."""

import ipaddress
import os
import resource
from contextlib import suppress
from pathlib import Path

_RDMA_DEVICES = Path("/sys/class/infiniband")
_CAP_IPC_LOCK = 1 << 14


def place() -> str:
    """UCX copies directly only between processes that share a kernel and these namespaces."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([boot, *(os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "ipc", "net"))])


def has_rdma() -> bool:
    return any(Path("/dev/infiniband").glob("uverbs*"))


def rdma_ports() -> dict[str, float]:
    """Those that are up, as UCX names them, each with its rate in bytes a second."""
    ports = {}
    for port in sorted(_RDMA_DEVICES.glob("*/ports/*")) if has_rdma() else ():
        with suppress(OSError):
            if (port / "state").read_text().split()[-1] == "ACTIVE":
                gigabits = float((port / "rate").read_text().split()[0])
                ports[f"{port.parents[1].name}:{port.name}"] = gigabits * 1e9 / 8
    return ports


def can_lock_memory() -> bool:
    """Any amount of it, as RDMA needs."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    unlimited = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY
    return unlimited or bool(int(status["CapEff"], 16) & _CAP_IPC_LOCK)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
