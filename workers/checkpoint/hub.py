"""Downloads a model's files from the hub, and tries again after a failure that may pass."""

import errno
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

log = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 4, 8)
"""The pause before each further attempt. The files that have arrived are kept."""
PROGRESS_SECONDS = 5.0
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class DownloadError(Exception):
    """The message is one line that says why and what to do."""


def cached(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder, which may lack files. Raises `OSError` or `ValueError`."""
    return _snapshot(name, revision, patterns, local=True)


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            with _progress_lines(name):
                return _snapshot(name, revision, patterns, local=False)
        except Exception as error:  # The hub's HTTP libraries raise types of their own.
            if _is_final(error) or (pause := next(pauses, None)) is None:
                raise DownloadError(_explain(error, name, revision)) from error
            log.warning("Cannot download %s (%s); trying again in %g s.", name, _first_line(error), pause)
            time.sleep(pause)


@contextmanager
def _progress_lines(name: str) -> Iterator[None]:
    """The hub's own bars show only on a terminal, and so not in a container's or a replica's log."""
    folder = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
    done, began = threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            with suppress(OSError):  # A file is renamed as it completes.
                if size := sum(file.stat().st_size for file in folder.iterdir()):
                    seconds = time.monotonic() - began
                    print(f"Downloading {name}: {size / 1e6:,.0f} MB after {seconds:.0f} s", file=sys.stderr)

    if not sys.stderr.isatty():
        threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _snapshot(name: str, revision: str | None, patterns: list[str], *, local: bool) -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, local_files_only=local
        )
    )


def _is_final(error: Exception) -> bool:
    if huggingface_hub.constants.HF_HUB_OFFLINE or isinstance(error, errors.HFValidationError):
        return True
    if status := getattr(getattr(error.__cause__ or error, "response", None), "status_code", None):
        return 400 <= status < 500 and status not in (408, 429)
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


def _explain(error: Exception, name: str, revision: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision or 'main'}; give one of its commits, tags or branches"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        model = f"{name} at revision {revision}" if revision else name
        problem = f"{model} is not a folder or a cached model, and the hub cannot be reached"
        return f"{problem}; check the name and the network"
    return f"cannot download {name} ({_first_line(error)}); check the network and the disk"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
