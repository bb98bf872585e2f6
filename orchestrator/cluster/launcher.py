"""What an embedded Ray runs to start a process for an actor. It asks a fork server for one.

It lasts as long as that process, since Ray watches it. It is run by its path, and imports only the standard
library, so what it assumes of Ray is listed and set up in `ray_internals.init_on_loopback`.
"""

import argparse
import json
import os
import resource
import socket
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = "FORK_SERVER_FOLDER"
"""The variable that tells where the servers' sockets are."""
PRELOADED = "FORK_SERVER_MODULE"
"""The variable by which an actor asks for the server that has imported a module. By default, Ray."""
RAYS_OWN = "FORK_SERVER_RAYS_LAUNCHER"
"""The variable that names the script whose place this one takes."""
_READ_AFTER_IMPORTS = {PRELOADED, "HOME", "PYTHONSAFEPATH"}


class Launch(NamedTuple):
    """What a child of this process would have inherited. Its standard streams travel beside this."""

    arguments: list[str]
    environ: dict[str, str]
    directory: str
    open_files: tuple[int, int]
    oom_score: str


def socket_path(folder: str, module: str) -> str:
    return f"{folder}/fork-{module}"


def is_same_user(connection: socket.socket) -> bool:
    """A launch holds secrets and runs code. The folder is private, but a cleaner of /tmp may remove it."""
    peer = struct.Struct("iII")
    _, user, _ = peer.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, peer.size))
    return bool(user == os.geteuid())


def can_fork(context: Mapping[str, Any], environ: Mapping[str, str]) -> bool:
    """Whether the servers' imports are those that a new interpreter would make in this runtime context."""
    others = {key for key, value in context.items() if value} - {"env_vars", "py_executable"}
    changed = {name for name, value in context.get("env_vars", {}).items() if environ.get(name) != value}
    same_python = context.get("py_executable", sys.executable) == sys.executable
    return same_python and not others and changed <= _READ_AFTER_IMPORTS


def ask_for_fork(arguments: list[str], variables: Mapping[str, str]) -> None:
    """Returns once the process has ended. Raises `OSError` if no server has taken the request."""
    launch = Launch(
        arguments,
        {**os.environ, **variables},
        os.getcwd(),
        resource.getrlimit(resource.RLIMIT_NOFILE),
        Path("/proc/self/oom_score_adj").read_text(),
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(socket_path(os.environ[FOLDER], variables.get(PRELOADED, "ray")))
        if not is_same_user(server):
            raise PermissionError("the fork server is another user's")
        socket.send_fds(server, [json.dumps(launch).encode()], [0, 1, 2])
        server.recv(1)


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", type=json.loads, default={}, dest="context")
    parser.add_argument("--language")
    options, arguments = parser.parse_known_args()
    if arguments[0].endswith(".py") and can_fork(options.context, os.environ):
        with suppress(OSError):  # A worker must be replaced even if its server has died.
            return ask_for_fork(arguments, options.context.get("env_vars", {}))
    os.execv(sys.executable, [sys.executable, os.environ[RAYS_OWN], *sys.argv[1:]])


if __name__ == "__main__":
    main()
