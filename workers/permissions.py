"""Whether another user of this host could change what a path holds."""

import contextlib
import grp
import os
import pwd
import stat
import tempfile
from pathlib import Path

_MAX_LINKS = 40


def exposure(path: Path) -> str | None:
    """How another user could change the file or folder, or put another in its place, and what to do."""
    folder, links = Path("/"), 0
    names = list(path.expanduser().absolute().parts)
    while names:
        entry = Path(os.path.normpath(folder / names.pop(0)))
        if entry == Path("/proc"):  # As from /dev/stdin: the caller has opened it for us.
            return None
        try:
            status = entry.lstat()
        except OSError:
            return _writers(folder)
        # In a sticky folder such as /tmp, only an entry's owner can replace it.
        if not folder.stat().st_mode & stat.S_ISVTX and (reason := _writers(folder)):
            return reason
        is_link = stat.S_ISLNK(status.st_mode)
        if status.st_uid not in _trusted_users() and not _is_exempt(folder if is_link else entry):
            return f"{entry} belongs to user {status.st_uid}; use a copy of your own, or mount it read-only"
        if not is_link:
            folder = entry
        elif (links := links + 1) > _MAX_LINKS:
            return f"{entry} is in a loop of links; remove it"
        else:
            names[:0] = entry.readlink().parts
    return _writers(folder)


def temp_folder_problem() -> str | None:
    """Why even a private folder in the temporary directory would not be safe, and what to do."""
    private = Path(tempfile.mkdtemp(prefix="baton-"))
    reason = exposure(private)
    private.rmdir()
    return reason and f"another user could replace temporary files: {reason}, or set TMPDIR to another"


def own_temp_folder(name: str) -> Path:
    """The same private folder at each start, unless another user has taken its name."""
    folder = Path(tempfile.gettempdir(), f"{name}-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-")) if exposure(folder) else folder


def _writers(path: Path) -> str | None:
    status = path.stat()
    if stat.S_ISCHR(status.st_mode) or _is_exempt(path):
        return None
    if status.st_mode & stat.S_IWOTH:
        advice = "use a folder of your own" if status.st_mode & stat.S_ISVTX else "run chmod o-w on it"
        return f"everyone can write {path}; {advice}"
    # With an access list, the group's bits stand for all the users that the list names.
    if status.st_mode & stat.S_IWGRP and (not _is_private(status.st_gid) or _has_access_list(path)):
        return f"other users can write {path} through its group or access list; run chmod g-w on it"
    return None


def _trusted_users() -> set[int]:
    return {0, os.geteuid(), int(os.environ.get("SUDO_UID", 0))}


def _is_private(group: int) -> bool:
    """Whether it is a trusted user's own group, as goes with a umask of 002.

    A directory service need not list a group's members, so finding no others there is not enough.
    """
    if group == 0:
        return True
    try:
        entry = grp.getgrgid(group)
        owner = pwd.getpwnam(entry.gr_name)
        members = [owner, *map(pwd.getpwnam, entry.gr_mem)]
    except KeyError:
        return False
    members += [user for user in pwd.getpwall() if user.pw_gid == group]
    return owner.pw_gid == group and {user.pw_uid for user in members} <= _trusted_users()


def _has_access_list(path: Path) -> bool:
    try:
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def _is_exempt(path: Path) -> bool:
    """Modes mean nothing on a read-only mount. Kubernetes opens a volume to all, but only within its pod."""
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return True
    return "KUBERNETES_SERVICE_HOST" in os.environ and path.stat().st_dev != os.stat("/").st_dev
