"""Adds and removes the disk tier's files, so that all workers together keep to one size limit.

The folder is its own index: a file's name says what it holds, and its time when it was last used. Only
the sum of the sizes is kept apart, in the file `usage`. That is raised before a write and lowered after a
removal, so a crash leaves it too high, until the next count.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from xxhash import xxh3_64_digest

from transfer.tiers.folder import Folder
from transfer.tiers.records import NAME
from transfer.tiers.store import Bytes

_USAGE = "usage"
_PARTIAL = "partial"
"""Only the lock's holder writes, so one name does, and a crash leaves no file that nobody knows of."""
_DISK_BLOCK_BYTES = 4096
_NAME_BYTES = 256


def charge(size: int) -> int:
    """What a file counts for: whole disk blocks, and its entry in the folder."""
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES + _NAME_BYTES


def last_use(status: os.stat_result) -> int:
    """A file from the future, as after the clock was set back, would otherwise never go."""
    return status.st_mtime_ns if status.st_mtime_ns <= time.time_ns() else 0


class Space:
    """`count`, `shrink` and `add` need `held`. Methods raise `OSError` or `FolderError`."""

    def __init__(self, folder: Folder, on_damage: Callable[[str], None]) -> None:
        self.folder = folder
        self.used = 0
        self._on_damage = on_damage
        self._stale = True
        self._oldest: list[tuple[int, int, str]] = []
        """The last use, negated start and name of each file at the last count, the next to go last.

        A file that is written or used later is newer than these, so one count serves until they are gone.
        """

    @contextmanager
    def held(self, stamp: int) -> Iterator[None]:
        with self.folder.lock():
            used = self._read_usage()
            if self._size(_PARTIAL) is not None:
                os.unlink(_PARTIAL, dir_fd=self.folder.top)
                self._stale = True
                self._on_damage(
                    f"a worker ended during a write; its {self.folder.path / _PARTIAL} is removed"
                )
            # In a new folder it is missing, and on a full disk it stays empty.
            elif used is None and (self.used or self._size(_USAGE)) and self.folder.is_in_place():
                self._on_damage(
                    f"{self.folder.path / _USAGE} is damaged or gone; the files are counted again"
                )
            if used is None or self._stale:
                self.count(stamp)
            else:
                self.used = used
            yield

    def refresh(self) -> None:
        if (used := self._read_usage()) is not None:
            self.used = used

    def count(self, stamp: int) -> None:
        """List the files. Those that were last used before `stamp` may go."""
        self._stale = False
        files = list(self.statuses(filter(NAME.fullmatch, self.names())))
        uses = ((last_use(status), -int(name.split("-")[1]), name) for name, status in files)
        self._oldest = sorted((use for use in uses if use[0] < stamp), reverse=True)
        self._write_usage(sum(charge(status.st_size) for _, status in files))

    def names(self) -> list[str]:
        # Listings through one descriptor share a position, so each thread needs its own.
        folder = os.open(".", os.O_RDONLY, dir_fd=self.folder.records)
        try:
            return os.listdir(folder)
        finally:
            os.close(folder)

    def statuses(self, names: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
        """Of those that are plain files. Anything else is not Baton's, whatever its name."""
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=self.folder.records, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    yield name, status

    def shrink(self, size: int, stamp: int) -> bool:
        """Remove files that were last used before `stamp`, the oldest first, until `size` bytes are used."""
        fresh = False
        while self.used > size:
            if not self._oldest or self._oldest[-1][0] >= stamp:
                if fresh:
                    return False
                self.count(stamp)
                fresh = True
                continue
            used_at, _, name = self._oldest.pop()
            if any(last_use(status) == used_at for _, status in self.statuses([name])):
                self._remove(name)
        return True

    def add(self, name: str, header: bytes, data: Bytes, stamp: int) -> None:
        """Readers see the whole file or none. What a power cut garbles fails its digests, so no fsync."""
        top, size = self.folder.top, charge(len(header) + data.nbytes)
        self._write_usage(self.used + size)
        try:
            with open(self._create(_PARTIAL, os.O_EXCL), "wb") as file:
                file.write(header)
                file.write(data.data)
                file.flush()
                os.utime(file.fileno(), ns=(stamp, stamp))
            replaced = sum(charge(status.st_size) for _, status in self.statuses([name]))
            os.rename(_PARTIAL, name, src_dir_fd=top, dst_dir_fd=self.folder.records)
        except OSError:
            with suppress(OSError):
                os.unlink(_PARTIAL, dir_fd=top)
            with suppress(OSError):
                self._write_usage(self.used - size)
            raise
        if replaced:
            self._write_usage(self.used - replaced)

    def discard(self, name: str) -> None:
        """Remove a damaged file without waiting for the lock. Its size may have changed, so count again."""
        if stat.S_ISREG(os.lstat(name, dir_fd=self.folder.records).st_mode):
            os.unlink(name, dir_fd=self.folder.records)
            self._stale = True

    def _remove(self, name: str) -> None:
        for _, status in list(self.statuses([name])):
            with suppress(FileNotFoundError):  # A reader has just discarded it.
                os.unlink(name, dir_fd=self.folder.records)
            self._write_usage(max(0, self.used - charge(status.st_size)))

    def _size(self, name: str) -> int | None:
        try:
            return os.lstat(name, dir_fd=self.folder.top).st_size
        except FileNotFoundError:
            return None

    def _read_usage(self) -> int | None:
        try:
            with open(os.open(_USAGE, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self.folder.top), "rb") as file:
                data = file.read(16)
        except OSError:
            return None
        return int.from_bytes(data[:8], "little") if xxh3_64_digest(data[:8]) == data[8:] else None

    def _write_usage(self, used: int) -> None:
        """In place, which a full disk allows."""
        data = used.to_bytes(8, "little")
        with open(self._create(_USAGE, 0), "wb") as file:
            file.write(data + xxh3_64_digest(data))
        self.used = used

    def _create(self, name: str, flags: int) -> int:
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600, dir_fd=self.folder.top)
