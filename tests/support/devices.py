"""Two devices of a kind, and how long work on them takes. Needs only torch."""

import os
import time

import torch


def pair(kind):
    """The devices of a sink and of a source. With one GPU, they share it."""
    if kind == "cpu":
        return torch.device("cpu"), torch.device("cpu")
    return torch.device("cuda", 0), torch.device("cuda", torch.cuda.device_count() - 1)


def seeing_only(device):
    """The variables with which Ray gives a process this device."""
    if device.type == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[device.index] if visible else str(device.index)}


def seconds(work, *devices):
    """The best of a few runs, the first of which loads kernels."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def copy_seconds(target, source):
    return seconds(lambda: target.copy_(source), source.device, target.device)


def speed(tensor, seconds):
    return f"{tensor.nbytes / seconds / 1e9:.4g} GB/s"


def numbered_pages(count, page_bytes, device):
    """Pages of which no two words are equal."""
    words = torch.arange(count * page_bytes // 4, dtype=torch.int32, device=device)
    return words.view(torch.uint8).view(count, page_bytes)
