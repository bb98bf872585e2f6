"""The real servers and launcher, with a script in the place of Ray's worker."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import psutil
import pytest

from orchestrator.cluster import launcher
from orchestrator.cluster.folders import make_scratch
from orchestrator.cluster.supervisor import kill_session, session_members
from tests.support.waiting import wait_for

RAYS_OWN = f"{find_spec('ray').submodule_search_locations[0]}/_private/workers/setup_worker.py"
PARENT = """
import sys
from pathlib import Path
from orchestrator.cluster.fork_server import start_fork_servers
start_fork_servers(Path(sys.argv[1]), "wave")
print(flush=True)
sys.stdin.read()
"""
ACTOR = """
import json, os, resource, subprocess, sys
print(json.dumps({
    "pid": os.getpid(), "leads": os.getpgid(0) == os.getpid(), "arguments": sys.argv[1:], "cwd": os.getcwd(),
    "home": os.environ["HOME"], "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "status": subprocess.call("exit 3", shell=True), "imported": sorted({"ray", "wave"} & sys.modules.keys()),
}), flush=True)
sys.stdin.read()
"""


@contextmanager
def fork_servers():
    """Gives their parent and their folder."""
    folder = make_scratch()
    (folder / "actor.py").write_text(ACTOR)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT, folder], **pipes, start_new_session=True) as parent:
        try:
            parent.stdout.readline()
            yield parent, folder
        finally:
            kill_session(parent.pid)
            shutil.rmtree(folder)


@pytest.fixture(scope="module")
def folder():
    with fork_servers() as (_, folder):
        yield folder


@contextmanager
def launch(folder, cwd=None, **variables):
    """Gives the launcher's process, and what the actor says of itself."""
    context = json.dumps({"env_vars": variables, "py_executable": sys.executable, "command_prefix": []})
    command = [sys.executable, launcher.__file__, folder / "actor.py", "--node=a b", "--language=PYTHON"]
    with subprocess.Popen(
        ["prlimit", "--nofile=333:", *command, f"--serialized-runtime-env-context={context}"],
        env=os.environ | {launcher.FOLDER: str(folder), launcher.RAYS_OWN: RAYS_OWN},
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        yield process, json.loads(process.stdout.readline())


@contextmanager
def make_listener():
    folder = make_scratch()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(launcher.socket_path(folder, "ray"))
        listener.listen()
        yield folder, listener
    shutil.rmtree(folder)


def is_gone(pid):
    return not psutil.pid_exists(pid)


def test_a_fork_has_what_a_child_of_the_launcher_would(folder, tmp_path):
    with launch(folder, tmp_path, HOME="/elsewhere") as (process, actor):
        assert actor.pop("pid") != process.pid
        assert actor == {
            "leads": True,
            "arguments": ["--node=a b"],
            "cwd": str(tmp_path),
            "home": "/elsewhere",
            "files": 333,
            "status": 3,
            "imported": ["ray"],
        }


def test_only_those_that_ask_have_the_module_and_all_have_one_parent(folder):
    with launch(folder, **{launcher.PRELOADED: "wave"}) as (_, worker), launch(folder) as (_, router):
        assert (worker["imported"], router["imported"]) == (["ray", "wave"], ["ray"])
        first, second = psutil.Process(worker["pid"]), psutil.Process(router["pid"])
        wait_for(lambda: first.ppid() == second.ppid() != 1, "the first server to adopt both")


def test_a_launcher_and_its_fork_end_together(folder):
    with launch(folder) as (process, actor):
        os.kill(actor["pid"], signal.SIGKILL)
        assert process.wait(30) == 0
    with launch(folder) as (process, actor):
        os.kill(actor["pid"], signal.SIGSTOP)
        process.kill()
        wait_for(lambda: is_gone(actor["pid"]), "the stopped fork to be killed and reaped", 30)


def test_a_launcher_tells_another_users_server_nothing(monkeypatch):
    with make_listener() as (folder, listener):
        monkeypatch.setenv(launcher.FOLDER, str(folder))
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(PermissionError):
            launcher.ask_for_fork(["actor.py"], {})
        with listener.accept()[0] as connection:
            assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("context", "forks"),
    [
        ({}, True),
        (
            {"env_vars": {"HOME": "/home", "RAY_X": "1"}, "py_executable": sys.executable, "container": {}},
            True,
        ),
        ({"env_vars": {"RAY_X": "2"}}, False),
        ({"env_vars": {"PYTHONPATH": "/code"}}, False),
        ({"py_executable": "/venv/bin/python"}, False),
        ({"command_prefix": ["cd", "/code", "&&"]}, False),
    ],
)
def test_an_actor_whose_imports_could_differ_is_not_forked(context, forks):
    assert launcher.can_fork(context, {"RAY_X": "1"}) is forks


@pytest.mark.full
def test_the_servers_end_with_their_parent_and_actors_then_start_as_in_ray():
    with fork_servers() as (parent, folder):
        with launch(folder, **{launcher.PRELOADED: "wave"}):
            pass
        parent.kill()
        wait_for(lambda: not session_members(parent.pid), "the servers to end", 30)
        with launch(folder, HOME="/elsewhere") as (process, actor):
            assert (actor["pid"], actor["imported"], actor["home"]) == (process.pid, [], "/elsewhere")
