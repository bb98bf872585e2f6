"""Forks the processes of an embedded Ray's actors, so that Ray, Serve and torch are imported only once.

One server has what its parent had imported. Another may add a module, such as torch, which a router must not
have. Their sockets are in a folder that only this user can enter.
"""

import ctypes
import fcntl
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from orchestrator.cluster.imports import import_quickly
from orchestrator.cluster.launcher import FOLDER, Launch, is_same_user, socket_path
from orchestrator.cluster.ray_internals import set_process_title

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LAUNCH_BYTES = 2**20


def start_fork_servers(folder: Path, preloaded: str | None) -> None:
    """Start one for Ray alone, and one for the module `preloaded`. They end with this process.

    Call it before Ray, gRPC, CUDA or a thread starts, and where nothing catches `SystemExit`: the forks end
    by that.
    """
    os.environ[FOLDER] = str(folder)
    modules = ["ray", preloaded] if preloaded else ["ray"]
    listeners = {module: _listen(socket_path(str(folder), module)) for module in modules}
    if not os.fork():
        os.chdir(folder)
        _serve_all(listeners)
    for listener in listeners.values():
        listener.close()


def _listen(path: str) -> socket.socket:
    """Requests wait here while the server imports."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    return listener


def _serve_all(listeners: dict[str, socket.socket]) -> NoReturn:
    # The first server adopts and reaps every actor, and what an actor leaves behind.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    module = next((other for other in listeners if other != "ray" and not os.fork()), "ray")
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    listener = listeners.pop(module)
    for other in listeners.values():
        other.close()
    _serve(module, listener)


def _serve(module: str, listener: socket.socket) -> NoReturn:
    set_process_title(f"baton fork server ({module})")
    # Ray gives an actor this value, and libraries read it as they load.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may run a program, and want its status.
    import_quickly(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        launcher, _ = listener.accept()
        if is_same_user(launcher) and not os.fork():
            listener.close()
            if os.fork():
                os._exit(0)
            _run_actor(launcher)
        launcher.close()


def _run_actor(launcher: socket.socket) -> NoReturn:
    message, streams, _, _ = socket.recv_fds(launcher, _LAUNCH_BYTES, 3)
    _die_with(launcher)
    launch = Launch(*json.loads(message))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # When an actor ends, Ray kills its group.
    os.chdir(launch.directory)
    os.environ.update(launch.environ)
    resource.setrlimit(resource.RLIMIT_NOFILE, launch.open_files)
    Path("/proc/self/oom_score_adj").write_text(launch.oom_score)
    sys.argv = launch.arguments
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def _die_with(launcher: socket.socket) -> None:
    """Ray may kill the launcher in place of this process. The kernel passes that on, even to a hung one."""
    fcntl.fcntl(launcher, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(launcher, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(launcher, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(launcher, select.POLLHUP)
    if closed.poll(0):
        os._exit(1)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
