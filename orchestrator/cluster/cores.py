"""Keeps some of a host's cores for the prefill workers of an embedded Ray.

A prefill worker on a CPU never idles, so each wake-up of another process on its core delays every waiting
prompt. The same time, taken from a decode worker, only makes its batch a little larger.
"""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil

from orchestrator.config.errors import ConfigError

_RESERVED = "RESERVED_PREFILL_CORES"


def split_cores(count: int) -> tuple[list[int], list[int]]:
    """The last `count` of the cores that this process may use, and the others. Raises `ConfigError`."""
    cores = sorted(os.sched_getaffinity(0))
    if count >= len(cores):
        raise ConfigError(
            f"prefill_cores is {count}, which leaves none of the {len(cores)} here to decode on; lower it"
        )
    return cores[-count:], cores[:-count]


def reserve_cores(count: int) -> None:
    """Leave them. So do all processes that start from this one, until they `enter_reserved_cores`."""
    reserved, others = split_cores(count)
    os.environ[_RESERVED] = ",".join(map(str, reserved))
    _run_on(others)


def enter_reserved_cores() -> None:
    _run_on([*map(int, os.environ[_RESERVED].split(","))])


def _run_on(cores: Collection[int]) -> None:
    """Linux keeps this for each thread."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
