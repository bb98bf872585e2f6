"""Which direct paths this process has to another's memory. Needs no NIXL."""

import os
from pathlib import Path


def place() -> str:
    """UCX copies directly only between processes that share a kernel and these namespaces."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([boot, *(os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "ipc", "net"))])


def has_rdma() -> bool:
    return any(Path("/dev/infiniband").glob("uverbs*"))
