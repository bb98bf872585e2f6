"""What a worker's machine offers to handoffs. protos/checkup.proto documents the fields."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.host import can_lock_memory, has_rdma
from transfer.transports.shard import LocalShard
from workers.server.disks import Disk, examine_disks


@dataclass(frozen=True)
class Machine:
    gpus: Sequence[str]
    gpu_devices: bool
    nixl_problem: str
    rdma: bool
    can_lock_memory: bool
    shared_memory_bytes: int
    disks: Sequence[Disk]


def examine_machine(nixl_problem: str) -> Machine:
    return Machine(
        gpus=[torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        gpu_devices=Path("/dev/nvidiactl").exists(),
        nixl_problem=nixl_problem,
        rdma=has_rdma(),
        can_lock_memory=can_lock_memory(),
        shared_memory_bytes=shutil.disk_usage("/dev/shm").total,
        disks=examine_disks(os.environ),
    )


def try_nixl() -> str:
    """Start an agent over one page, on the GPU if there is one. Returns the problem, if any."""
    layout = Layout((Plane("probe", Role.OTHER, page_tokens=1, page_bytes=4096, format="zeros"),))
    store = PageStore.allocate(
        layout, {"probe": 1}, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    )
    try:
        LocalShard(store, HandoffSettings(transport="nixl")).close()
    except RuntimeError as error:
        return str(error.__cause__)
    return ""
