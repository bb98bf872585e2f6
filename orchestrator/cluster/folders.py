"""Keeps Ray's and the replicas' files where no other user of the host can write."""

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from orchestrator.config.errors import ConfigError
from orchestrator.config.permissions import require_protected
from workers.permissions import exposure, own_temp_folder, temp_folder_problem

log = logging.getLogger(__name__)

_LONGEST_TEMP_FOLDER = 16
"""A socket's whole path must fit in 107 bytes, and Ray's are deep."""


def make_scratch() -> Path:
    """A folder that only this user can enter. Raises `ConfigError`."""
    _require_safe_temp_folder()
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
    scratch = Path(tempfile.mkdtemp(prefix="baton-", dir=None if short else "/tmp"))
    if reason := exposure(scratch):
        scratch.rmdir()
        raise ConfigError(f"another user could replace Ray's folder: {reason}, or set TMPDIR to another")
    return scratch


def ray_folder(scratch: Path) -> Path:
    """Ray makes its folder and those in it writable by all, so it must not be the scratch folder itself."""
    return scratch / "ray"


def ensure_ray_token(path: Path) -> None:
    """Ray makes a missing token only in its home, where the user would not find it. Raises `ConfigError`."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(path, "x", opener=_open_for_owner) as file:
            file.write(secrets.token_hex(32))
    except OSError as error:
        raise ConfigError(
            f"cannot make Ray's token {path}: {error.strerror}; set RAY_AUTH_TOKEN_PATH"
        ) from None
    require_protected(path, "Ray's token")


def leave_shared_folders() -> None:
    """For a replica, before it imports an engine. Raises `ConfigError`."""
    leave_shared_directory()  # A replica inherits the one in which its node was started.
    _require_safe_temp_folder()
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        # By default torch imports compiled code from a folder in /tmp, whoever has made it.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(own_temp_folder("torchinductor-baton"))


def leave_shared_directory() -> None:
    """Before NIXL is imported: UCX reads a ucx.conf in the working directory."""
    if reason := exposure(Path.cwd()) or exposure(Path("ucx.conf")):
        log.warning("Working in / instead of %s, since %s.", Path.cwd(), reason)
        os.chdir("/")


def _require_safe_temp_folder() -> None:
    if problem := temp_folder_problem():
        raise ConfigError(problem)


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
