"""The plugin of `make test-gpu`: it keeps the checks of the device at hand, and sums them up by part."""

from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    title: str
    needs: str
    """The modules without which it is skipped."""


PARTS = {
    "test_fence.py": Part("Fences", "torch numpy xxhash"),
    "test_digests.py": Part("Digests", "torch numpy xxhash"),
    "test_digest_rate.py": Part("The digest kernel's rate", "torch triton"),
    "test_device_copy.py": Part("A copy between devices", "torch"),
    "test_reads.py": Part("NIXL reads between devices", "torch numpy xxhash nixl"),
    "test_engine_on_device.py": Part("The torch engine", "torch numpy xxhash safetensors"),
    "test_handoff.py": Part(
        "A handoff on each engine",
        "torch numpy xxhash safetensors grpc google.protobuf prometheus_client",
    ),
}


def gpu_names():
    if not find_spec("torch"):
        return []
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def pytest_collection_modifyitems(items):
    on_gpu = bool(gpu_names())
    items[:] = [item for item in items if bool(item.get_closest_marker("gpu")) == on_gpu]


def pytest_terminal_summary(terminalreporter):
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(gpu_names()).items())
    terminalreporter.section(f"Baton on {gpus}" if gpus else "torch sees no GPU: these ran on the CPU")
    for file, part in PARTS.items():
        counts, notes = Counter(), []
        for outcome in "passed", "failed", "error", "skipped":
            for report in terminalreporter.stats.get(outcome, ()):
                if Path(report.fspath).name == file:
                    counts[outcome] += 1
                    notes += [text for _, text in getattr(report, "user_properties", ())]
                    if outcome == "skipped":
                        notes.append(report.longrepr[2].replace("Skipped", "skipped"))
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        terminalreporter.line(
            f"{part.title}: {tally or 'not run'}", red=bool(counts["failed"] + counts["error"])
        )
        for note in dict.fromkeys(notes):
            terminalreporter.line(f"    {note}")
