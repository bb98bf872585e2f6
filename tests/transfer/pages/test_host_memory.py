import ctypes
import mmap
import platform

import pytest
import torch

from tests.support.waiting import wait_for
from transfer.pages import host_memory


def absent_pages(memory):
    flags = (ctypes.c_ubyte * -(-len(memory) // mmap.PAGESIZE))()
    assert (
        ctypes.CDLL(None).mincore(ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(len(memory)), flags)
        == 0
    )
    return sum(not flag & 1 for flag in flags)


@pytest.mark.skipif([*map(int, platform.release().split(".")[:2])] < [5, 14], reason="needs Linux 5.14")
def test_all_memory_is_taken_unused_and_what_is_written_meanwhile_stays():
    memory = host_memory.zeros((64 << 20) + 5)
    memory[-1] = 7
    wait_for(lambda: not absent_pages(memory), "the memory", seconds=20)
    assert torch.count_nonzero(memory) == 1 and memory[-1] == 7
