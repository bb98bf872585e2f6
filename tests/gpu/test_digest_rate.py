"""Each page that moves is digested at both ends, so the kernel should keep up with a copy."""

import pytest
import torch

from tests.support.devices import copy_seconds, seconds, speed
from transfer.pages.digest_kernel import add_segment

PAGE_BYTES = 2**16


def test_the_kernel_digests_scattered_pages_beside_a_copy(device, note):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernel is compiled for the GPU in this process")
    count = 16384 if device == "cuda" else 2  # The interpreter is slow.
    torch.manual_seed(0)
    pool = torch.randint(256, (count, PAGE_BYTES), dtype=torch.uint8, device=device)
    weights = torch.randint(2**62, (PAGE_BYTES // 4,), device=device)
    rows = torch.randperm(count, device=device)
    sums = torch.zeros_like(rows)

    taken = seconds(lambda: add_segment(sums.zero_(), pool, rows, weights, 0), pool.device)
    copied = copy_seconds(torch.empty_like(pool), pool)
    note(f"{speed(pool, taken)}, which is {copied / taken:.2g} of the rate of a copy within the device")
    words = pool[rows[-256:]].view(torch.int32).long() & 0xFFFFFFFF
    assert torch.equal(sums[-256:], (words * weights).sum(1))
