"""Runs Ray's driver as a child in a session of its own, and sees to it that the whole session ends.

The terminal's signals so reach only this process. The child's standard input stays open: its end, by a
signal here or by this process's death, tells the child to stop.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import psutil

from orchestrator.cluster.environment import DRIVER, embedded_environment
from orchestrator.cluster.folders import make_scratch, ray_folder
from orchestrator.config.keys import reveal
from orchestrator.config.settings import Config

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
REPEAT_SECONDS = 0.5
"""Signals closer than this are one: a wrapper may pass on the signal that its whole group got."""
KILL_SECONDS = 30
"""A process that is stuck in a device's driver outlives even SIGKILL."""
FAILURE_REPORTED = 3
"""The driver's exit status once it has told the user why. Ray itself ends a driver with 1."""
_RUN_DRIVER = (
    "from orchestrator.cluster.imports import import_quickly; "
    "import_quickly('orchestrator.cluster.driver').main()"
)


def supervise(
    check: Callable[[], Config], reload: Callable[[Config], Mapping[str, Any]], *, embedded: bool
) -> int:
    """Serve until a signal or a failure. Returns the exit status. Raises `ConfigError`, and as `check` does.

    `check` gives the settings, and runs while the child imports Ray. On SIGUSR1, `reload` gives those that
    now differ from them, or raises the reason to keep them.
    """
    scratch = make_scratch() if embedded else None
    child = subprocess.Popen(
        # -P keeps the working directory, which may hold a `workers` of its own, off the import path.
        [sys.executable, "-P", "-c", _RUN_DRIVER, str(scratch or "")],
        stdin=subprocess.PIPE,
        env=os.environ | (embedded_environment(os.environ) if embedded else DRIVER),
        start_new_session=True,
    )
    assert child.stdin is not None
    try:
        config = check()
    except BaseException:
        with child:
            child.kill()
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        raise
    # The config holds secrets, and anyone can read a command line.
    with contextlib.suppress(BrokenPipeError):  # The child's status tells why.
        child.stdin.write(json.dumps(config.model_dump(exclude_unset=True), default=reveal).encode() + b"\n")
        child.stdin.flush()
    stopped_at: float | None = None

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal stopped_at
        if stopped_at is None:
            stopped_at = time.monotonic()
            assert child.stdin is not None
            child.stdin.close()
        elif time.monotonic() - stopped_at > REPEAT_SECONDS:
            child.kill()

    def on_reload(number: int, frame: FrameType | None) -> None:
        assert child.stdin is not None
        try:
            changes = reload(config)
            child.stdin.write(json.dumps(changes).encode() + b"\n")
            child.stdin.flush()
            line = f"Settings reloaded; changed since the start: {', '.join(changes) or 'none'}"
        except Exception as error:  # No mistake in the file may stop the server.
            line = f"baton: keeping the last settings: {error}"
        with contextlib.suppress(OSError):  # The terminal may be gone.
            print(line, file=sys.stderr)

    signal.signal(signal.SIGUSR1, on_reload)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup still works.
            signal.signal(number, on_signal)
    status = child.wait()
    kill_session(child.pid)
    if stopped_at is not None:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        return 0
    if status < 0:
        print(f"baton: Ray's driver was ended by {signal.Signals(-status).name}", file=sys.stderr)
    elif status != FAILURE_REPORTED:
        print(f"baton: Ray's driver ended with status {status}; Ray's head may have died", file=sys.stderr)
    if scratch:
        print(f"Ray's logs are in {ray_folder(scratch) / 'session_latest' / 'logs'}", file=sys.stderr)
    return 1


def kill_session(session: int) -> None:
    """Kill every process of a session but this one, and wait up to `KILL_SECONDS` until they are gone."""
    deadline = time.monotonic() + KILL_SECONDS
    while (members := session_members(session)) and time.monotonic() < deadline:
        for process in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)


def session_members(session: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
            if pid != os.getpid() and os.getsid(pid) == session:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    members.append(process)
    return members
