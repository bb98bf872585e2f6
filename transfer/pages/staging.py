"""Host memory through which pages pass on their way to or from a GPU or another process."""

import mmap
import os
import secrets
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class Staged(NamedTuple):
    """A part of a `Staging`. Any process of this user on this host can open it, so no bytes are pickled."""

    path: str
    id: str
    """A descriptor's number, and so the path, may be used again."""
    start: int
    stop: int

    def array(self) -> npt.NDArray[np.uint8]:
        return _mapped(self.path, self.id)[self.start : self.stop]


class Staging:
    """It has no name in any file system, so it ends with its processes, however they end."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._descriptor = os.memfd_create("baton-staging")
        os.ftruncate(self._descriptor, nbytes)
        self._path, self._id = f"/proc/{os.getpid()}/fd/{self._descriptor}", secrets.token_hex(8)

    def part(self, start: int, stop: int) -> Staged:
        return Staged(self._path, self._id, start, stop)

    def close(self) -> None:
        os.close(self._descriptor)


@lru_cache(16)
def _mapped(path: str, id: str) -> npt.NDArray[np.uint8]:
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype=np.uint8)
