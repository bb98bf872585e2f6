"""Which paths this process has to others. Needs no NIXL."""

import ipaddress
import os
from pathlib import Path


def place() -> str:
    """UCX copies directly only between processes that share a kernel and these namespaces."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([boot, *(os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "ipc", "net"))])


def has_rdma() -> bool:
    return any(Path("/dev/infiniband").glob("uverbs*"))


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
