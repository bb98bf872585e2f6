"""Baton's NIXL agent reads from another process's device, and lets go of its memory when it dies."""

import mmap
import os
import pickle
import random
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.devices import copy_seconds, numbered_pages, pair, seconds, seeing_only, speed
from tests.support.page_source import PAGE_BYTES, start_agent
from tests.support.paths import ROOT
from transfer.transports.ucx_paths import is_tcp

pytestmark = pytest.mark.full
WAIT_SECONDS = 60


@contextmanager
def source_process(device, count):
    command = [sys.executable, "-m", "tests.support.page_source", device.type, str(count)]
    pipe, environment = subprocess.PIPE, os.environ | seeing_only(device)
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe) as process:
        try:
            yield process, *pickle.load(process.stdout)
        finally:
            process.kill()


def used_bytes(device, process=None):
    """A host's memory is too busy to tell, so there it is only the process's own."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE if process else 0


def test_reads_are_right_and_direct_and_a_dead_source_leaves_no_memory(device, note, no_rdma):
    here, there = pair(device)
    count = 4096 if device == "cuda" else 256
    pool = torch.zeros(count, PAGE_BYTES, dtype=torch.uint8, device=here)
    copied = copy_seconds(pool, numbered_pages(count, PAGE_BYTES, there))
    theirs = random.Random(0).sample(range(count), count)
    expected = numbered_pages(count, PAGE_BYTES, here)[theirs]
    with closing(start_agent(pool)[1]) as sink:

        def read(name, pages):
            sink.read(name, "kv", theirs[:pages], range(pages)).result(WAIT_SECONDS)

        # UCX keeps only its first peer on a GPU mapped between reads, so the second may be slower.
        for title in "a source", "its replacement":
            pool.zero_()
            assert not torch.equal(pool, expected)  # This also waits for the device, and sizes torch's cache.
            before = used_bytes(there)
            with source_process(there, count) as (process, name, endpoint):
                path = sink.connect(name, endpoint).result(WAIT_SECONDS)
                whole, one = (seconds(partial(read, name, pages)) for pages in (count, 1))
                note(f"from {title} on {there} to {here}: {path}")
                rate = f"{speed(pool, whole)}, {copied / whole:.2g} of a device copy"
                note(f"  {rate}; one page in {one * 1e3:.2f} ms")
                assert torch.equal(pool, expected)
                assert path and not is_tcp(path), "UCX has no direct path, so pages would travel over gRPC"
                assert used_bytes(there, process) - before > pool.nbytes / 2

                process.kill()
                sink.disconnect(name).result(WAIT_SECONDS)
                deadline = time.monotonic() + WAIT_SECONDS
                while used_bytes(there, process) - before > pool.nbytes / 2:
                    assert time.monotonic() < deadline, "the dead source's memory is still allocated"
                    time.sleep(0.1)
    note("each source's memory was free again after it was killed")
