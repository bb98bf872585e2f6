"""What the link between two devices gives without NIXL. Some hosts' direct copies are fast but wrong."""

import torch

from tests.support.devices import copy_seconds, numbered_pages, pair, speed


def test_a_copy_between_devices_keeps_every_byte(device, note):
    here, there = pair(device)
    count = 4096 if device == "cuda" else 64
    source = numbered_pages(count, 2**18, there)
    target = torch.zeros_like(source, device=here)
    note(f"{there} to {here}: {speed(source, copy_seconds(target, source))}")
    if here != there and not torch.cuda.can_device_access_peer(here, there):
        note("these GPUs do not reach each other, so that went through host memory")
    assert torch.equal(target, numbered_pages(count, 2**18, here))
