"""The free space where a worker writes. protos/checkup.proto documents the fields."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Disk:
    path: str
    uses: list[str]
    free_bytes: int
    out_of_inodes: bool
    needed_to_start: bool = False


def examine_disks(environ: Mapping[str, str]) -> list[Disk]:
    """One for each file system. A read-only one, as a model's volume may be, cannot fill."""
    disks: dict[int, Disk] = {}
    for use, folder, needed in _folders(environ):
        folder = folder.expanduser().absolute()
        existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        space = os.statvfs(existing)
        if space.f_blocks and not space.f_flag & os.ST_RDONLY:
            found = Disk(
                str(existing), [], space.f_bavail * space.f_frsize, space.f_files > space.f_favail == 0
            )
            disk = disks.setdefault(existing.stat().st_dev, found)
            disk.uses.append(use)
            disk.needed_to_start |= needed
    return list(disks.values())


def _folders(environ: Mapping[str, str]) -> list[tuple[str, Path, bool]]:
    """What is written, where, and whether at every start."""
    # Not `tempfile.gettempdir`, which passes over a full folder.
    temporary = environ.get("TMPDIR") or "/tmp"
    cache = environ.get("XDG_CACHE_HOME") or "~/.cache"
    models = environ.get("HF_HUB_CACHE") or environ.get("HF_HOME") or f"{cache}/huggingface"
    folders = [
        ("temporary files", Path(temporary), True),
        ("Ray's logs", Path(environ.get("RAY_TMPDIR") or temporary), True),
        ("downloads", Path(models), False),
    ]
    if kernels := environ.get("VLLM_CACHE_ROOT"):  # Every vLLM worker sets it.
        folders.append(("compiled kernels", Path(kernels), True))
    if kernels := environ.get("SGLANG_CACHE_DIR"):
        folders.append(("SGLang's kernels", Path(kernels), True))
    return folders
