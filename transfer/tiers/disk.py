"""The tier in a folder, which the workers of a host share, and which outlasts them."""

import errno
import os
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from transfer.tiers import records
from transfer.tiers.counters import Fault
from transfer.tiers.folder import Exposure, Folder, FolderError, own_path
from transfer.tiers.records import DamagedError
from transfer.tiers.space import Space, charge, last_use
from transfer.tiers.store import Address, BlockShape, Bytes, Record, Run, TierStore

_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_MOST_PARTS = os.sysconf("SC_IOV_MAX")
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_MOST_ANNOUNCED = 2**14
"""Of the files that one survey finds, the newest. Routers keep no more."""


class DiskStore(TierStore):
    """Opening reads no record, and a reader never waits for a writer."""

    name = "disk"

    def __init__(self, shape: BlockShape, limit: int, path: Path, exposure: Exposure) -> None:
        super().__init__(shape, limit)
        self._path = path
        self._exposure = exposure
        self._namespace = records.namespace(shape.fingerprint)
        self._lock = threading.Lock()
        """Over `_space`'s replacement and `_announced`."""
        self._space: Space | None = None
        self._announced: set[str] = set()
        self._surveyed: tuple[Space, int] | None = None
        """The folder at the last survey, and when it had last changed."""
        self._closed = False
        with self._faults():
            self._open()

    @property
    def used(self) -> int:
        return space.used if (space := self._space) else 0

    def raise_epoch(self, epoch: int) -> None:
        super().raise_epoch(epoch)
        with self._faults():
            self._open().folder.raise_epoch(self.epoch)

    def reject(self, run: Run) -> None:
        if space := self._space:
            self._discard(space, run.record.handle, "does not match its digests", run.record)

    def survey(self) -> None:
        self._notice_deletion()
        # A deleted folder is made again by the next write, not while someone is still deleting it.
        if not self._space and os.path.isdir(own_path(self._path) / "records"):
            with suppress(OSError, FolderError):  # The first try has said why.
                self._open()
        if not (space := self._space):
            return
        with self._faults():
            # Another deployment that shares the folder may have found a wrong worker.
            super().raise_epoch(space.folder.epoch())
            changed = os.fstat(space.folder.records).st_mtime_ns
            before, self._surveyed = self._surveyed, (space, changed)
            # File times are coarse, so a change just after a survey may leave the folder's as it was.
            if before != self._surveyed or time.time_ns() - changed < 2e9:
                self._announce(space)
                space.refresh()
            space.folder.raise_epoch(self.epoch)
            if not before or before[0] is not space:
                with space.held(now := time.time_ns()):
                    space.shrink(self.limit, now)

    def close(self) -> None:
        with self._lock:
            self._space, self._surveyed, self._closed = None, None, True

    def _use(self, address: Address, stamp: int) -> Record | None:
        space = self._space
        return self._examine(space, records.file_name(self._namespace, address), stamp) if space else None

    def _read(self, record: Record, offset: int, into: Sequence[Bytes]) -> bool:
        if not (space := self._space):
            return False
        offset += records.header_bytes(record)
        try:
            file = os.open(record.handle, _READ_FLAGS, dir_fd=space.folder.records)
            try:
                for first in range(0, len(into), _MOST_PARTS):
                    parts = into[first : first + _MOST_PARTS]
                    if os.preadv(file, parts, offset) != (size := sum(map(len, parts))):  # type: ignore[arg-type]
                        raise DamagedError("is cut short")
                    offset += size
            finally:
                os.close(file)
        except FileNotFoundError:
            return False
        except (DamagedError, OSError) as error:
            self._failed(space, record.handle, error, record)
            return False
        return True

    def _write(self, record: Record, data: Bytes, stamp: int) -> bool:
        name = records.file_name(self._namespace, record.address)
        header = records.header(name, record)
        if (size := charge(len(header) + data.nbytes)) > self.limit:
            return False
        with self._faults(), (space := self._open()).held(stamp):
            if not space.shrink(self.limit - size, stamp):
                return False
            try:
                space.add(name, header, data, stamp)
            except OSError as error:
                # Were nothing to go, a disk smaller than the limit would keep its first pages for ever.
                if error.errno not in _NO_SPACE or space.used < size:
                    raise
                self._report(error)
                space.shrink(space.used - size, stamp)
                space.add(name, header, data, stamp)
            with self._lock:
                self._announced.add(name)
                self.on_change(record.address, record.keys)
            return True
        return False

    def _open(self) -> Space:
        self._notice_deletion()
        with self._lock:
            if self._closed:
                raise FolderError("the worker has stopped using it")
            if not self._space:
                folder = Folder(self._path, self._exposure)
                self.epoch = max(self.epoch, folder.epoch())
                folder.raise_epoch(self.epoch)
                self._space = Space(folder, lambda text: self.counters.fault(Fault.DAMAGED, text))
                self._space.refresh()
            return self._space

    def _notice_deletion(self) -> bool:
        with self._lock:
            if not self._space or self._space.folder.is_in_place():
                return False
            self._space = None
            self._withdraw(set(self._announced))
        self.counters.fault(
            Fault.DELETED,
            f"{own_path(self._path)} was deleted; its pages will be computed again, and the folder made anew",
        )
        return True

    def _examine(self, space: Space, name: str, stamp: int = 0) -> Record | None:
        try:
            return self._header(space, name, stamp)
        except FileNotFoundError:
            return None
        except (DamagedError, OSError) as error:
            self._failed(space, name, error, None)
            return None

    def _header(self, space: Space, name: str, stamp: int = 0) -> Record:
        file = os.open(name, _READ_FLAGS, dir_fd=space.folder.records)
        try:
            if not stat.S_ISREG((status := os.fstat(file)).st_mode):
                raise DamagedError("is not a plain file")
            record = records.read_header(file, name, status.st_size)
            if stamp > last_use(status):
                with suppress(OSError):  # A read-only disk still serves what it has.
                    os.utime(file, ns=(stamp, stamp))
            return record
        finally:
            os.close(file)

    def _failed(self, space: Space, name: str, error: Exception, record: Record | None) -> None:
        if not isinstance(error, OSError):
            self._discard(space, name, str(error), record)
        elif error.errno in (errno.EIO, errno.EACCES, errno.ELOOP):
            self._discard(space, name, f"cannot be read ({error.strerror})", record)
        else:  # The file is not at fault, as when the process is out of descriptors.
            self._report(error)

    def _discard(self, space: Space, name: str, problem: str, record: Record | None) -> None:
        """`record` is what the file was taken to hold. Another worker may have replaced it since."""
        with suppress(DamagedError, OSError):
            if self._header(space, name) != record:
                return
        try:
            space.discard(name)
        except FileNotFoundError:  # It was evicted, or another reader has reported it.
            return
        except OSError:  # The next write reports a disk that is read-only.
            pass
        self.counters.fault(
            Fault.DAMAGED, f"{space.folder.path}/records/{name} {problem}; its pages will be computed again"
        )
        with self._lock:
            self._withdraw({name} & self._announced)

    def _announce(self, space: Space) -> None:
        """Tell of what other workers, or a predecessor, have written and removed."""
        with self._lock:
            known = set(self._announced)
        names = {name for name in space.names() if name.startswith(self._namespace)}
        new = sorted(
            (last_use(status), name)
            for name, status in space.statuses(filter(records.NAME.fullmatch, names - known))
        )
        with self._lock:
            self._withdraw((known - names) & self._announced)
            self._announced.update(name for _, name in new)
        for _, name in new[-_MOST_ANNOUNCED:]:
            if self._space is space and (record := self._examine(space, name)):
                self.on_change(record.address, record.keys)

    def _withdraw(self, names: set[str]) -> None:
        self._announced -= names
        for name in names:
            self.on_change(records.address_of(name), None)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FolderError) as error:
            if not self._closed and not self._notice_deletion():
                self._report(error)

    def _report(self, error: OSError | FolderError) -> None:
        if isinstance(error, FolderError):
            self.counters.fault(Fault.UNUSABLE, str(error))
        elif error.errno in _NO_SPACE:
            self.counters.fault(
                Fault.FULL,
                f"the disk of {self._path} is full, so fewer pages are kept; free some space, or lower "
                "disk_cache_gib",
            )
        else:
            self.counters.fault(
                Fault.UNUSABLE,
                f"no pages are saved to {self._path} until this is put right: {error.strerror}",
            )
