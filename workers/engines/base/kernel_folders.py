"""Chooses folders for compiled kernels, where no other user can put code in their place."""

import logging
import os
from pathlib import Path

from workers.permissions import exposure, own_temp_folder

log = logging.getLogger(__name__)


def choose_folder(variable: str, default: Path) -> Path:
    """Sets the variable. One that is set holds, if its folder is safe."""
    folder = Path(os.environ.get(variable) or default).expanduser().absolute()
    if problem := _problem(folder):
        folder = own_temp_folder(f"baton-{variable.lower()}")
        log.warning("Compiled kernels go to %s, since %s, or set %s.", folder, problem, variable)
    os.environ[variable] = str(folder)
    return folder


def _problem(folder: Path) -> str | None:
    try:
        _make_private(folder)
    except OSError as error:
        return f"{folder} cannot be made: {error.strerror}; make it"
    return exposure(folder) or (None if os.access(folder, os.W_OK) else f"{folder} is read-only; change that")


def _make_private(folder: Path) -> None:
    """`parents=True` would leave the parents' modes to the umask."""
    if not folder.parent.exists():
        _make_private(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
