"""The disk tier's folder: whether it may be used, its lock, and its cache epoch."""

import fcntl
import os
import re
import stat
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transfer.tiers.records import VERSION

LOCK_SECONDS = 5.0

Exposure = Callable[[Path], str | None]
"""Says how another user could change a path, if one could."""


class FolderError(Exception):
    """Why a folder is not used, and what to do."""


def own_path(given: Path) -> Path:
    """Baton touches nothing else in the folder that it is given."""
    return given / f"baton-pages-{VERSION}"


def later_format(given: Path) -> str | None:
    """The message for a folder in which a later release keeps its pages."""
    if (version := max(_numbers("baton-pages-", os.listdir(given)), default=0)) > VERSION:
        return (
            f"{given} holds pages in format {version}, and this release knows only {VERSION}, so it leaves "
            "the folder alone; upgrade Baton, or give another folder"
        )
    return None


class Folder:
    """Files are opened through descriptors, so nothing that takes the path's place later is trusted."""

    def __init__(self, given: Path, exposure: Exposure) -> None:
        """Makes what is missing. Raises `FolderError` or `OSError`."""
        self.path = own_path(given)
        _require_protected(given, exposure)
        _make(given)
        if message := later_format(given):
            raise FolderError(message)
        self.top = self._open(self.path, exposure)
        self.records = self._open(self.path / "records", exposure)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.records), os.stat(self.path / "records"))
        except OSError:
            return False

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Against all other writers, of this process too. The kernel frees it when its holder is killed."""
        lock, deadline = os.open(".", os.O_RDONLY, dir_fd=self.top), time.monotonic() + LOCK_SECONDS
        try:
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise FolderError(
                        f"another process has held the lock on {self.path} for {LOCK_SECONDS:g} s"
                    )
                time.sleep(0.005)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
            os.close(lock)

    def epoch(self) -> int:
        """It is in the name of an empty file, where no damage to contents reaches it."""
        return max(_numbers("epoch-", os.listdir(self.top)), default=0)

    def raise_epoch(self, epoch: int) -> None:
        if epoch > (before := self.epoch()):
            os.close(os.open(f"epoch-{epoch}", os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=self.top))
            os.fsync(self.top)
            with suppress(FileNotFoundError):
                os.unlink(f"epoch-{before}", dir_fd=self.top)

    def _open(self, path: Path, exposure: Exposure) -> int:
        _make(path)
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        # Not before the last thread has done with it, or its number could come to mean another file.
        weakref.finalize(self, os.close, folder)
        _require_protected(path, exposure)
        if not os.path.samestat(status := os.fstat(folder), os.stat(path)):
            raise FolderError(f"{path} was replaced while it was being opened")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):  # as after a copy
            with suppress(OSError):
                os.fchmod(folder, status.st_mode & stat.S_IRWXU)
        return folder


def _require_protected(path: Path, exposure: Exposure) -> None:
    # What is missing will be made private, and is checked then.
    if os.path.lexists(path) and (reason := exposure(path)):
        raise FolderError(f"another user could change {path}, so it is not used: {reason}")


def _make(path: Path) -> None:
    """`Path.mkdir` would leave the parents' modes to the umask."""
    for folder in reversed((path, *path.parents)):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _numbers(prefix: str, names: list[str]) -> Iterator[int]:
    return (int(match[1]) for name in names if (match := re.fullmatch(prefix + "([0-9]{1,9})", name)))
