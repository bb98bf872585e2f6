"""What the hardware under a path should carry, for `baton doctor`."""

import timeit
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from transfer.rpc.host import rdma_ports
from transfer.transports.ucx_paths import lanes

_GPUS = Path("/sys/bus/pci/drivers/nvidia")
_COPIED_BYTES = 64 * 2**20


def link_rate(paths: Sequence[str], gpus: int) -> float:
    """Bytes a second over the paths of all of a worker's ranks; 0 where nothing tells, as for TCP. Blocks.

    UCX's own estimates are of no use: it takes every pair of GPUs for NVLink, and loopback for 12 MB/s.
    """
    used = {lane for path in paths for lane in lanes(path)}
    transports = {transport for transport, _ in used}
    if transports == {"cuda_ipc"}:
        return gpus * _pcie_rate()
    if transports == {"cma"}:
        return _copy_rate()
    ports, devices = rdma_ports(), {device for _, device in used}
    return sum(ports.get(device, 0.0) for device in devices)


def _pcie_rate() -> float:
    """That of the slowest GPU. NVLink is faster still. An idle link slows down, so this reads the maximum."""
    rates = []
    for speed in _GPUS.glob("*/max_link_speed"):
        with suppress(OSError, ValueError):  # A virtual machine may say "Unknown".
            width = int(speed.with_name("max_link_width").read_text())
            rates.append(float(speed.read_text().split()[0]) * 1e9 * width / 8)
    return min(rates, default=0.0)


def _copy_rate() -> float:
    source, target = np.ones((2, _COPIED_BYTES), np.uint8)
    return _COPIED_BYTES / min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=3))
