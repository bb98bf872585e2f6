"""The real agents, with the configs of docs/use/agents.md, against the real router and a scripted engine."""

import contextlib
import os
import re
import shlex
import signal
import subprocess

import pytest

from orchestrator.config.lists import read_list
from tests.support.network import is_isolated
from tests.support.paths import ROOT
from tests.support.scripted import scripted_router, write_v4_folder

INSTALLED = ROOT / ".tools" / "agents" / "node_modules"
PAGE = (ROOT / "docs/use/agents.md").read_text()


@pytest.fixture(scope="session")
def agents_router(tmp_path_factory):
    command = shlex.split(re.search(r"^baton serve .*", PAGE, re.MULTILINE)[0])
    aliases = read_list(command[command.index("--model-alias") + 1])
    folder = write_v4_folder(tmp_path_factory.mktemp("v4"))
    with scripted_router(folder, profile="v4", model_alias=aliases) as router:
        yield router


@pytest.fixture
def backend(agents_router):
    agents_router.backend.reset()
    return agents_router.backend


@pytest.fixture(scope="session")
def documented(agents_router):
    """The page's code blocks in one language, pointed at the test's router."""
    page = PAGE.replace("http://127.0.0.1:8000", agents_router.url)
    return lambda language: re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def installed(pattern):
    found = sorted(INSTALLED.glob(pattern), key=lambda path: len(str(path)))
    if not found:
        pytest.skip(
            "the agents are not installed in .tools/agents: run `make install-tools` with npm at hand"
        )
    return found[0]


class Machine:
    """A fresh home and project, in which an agent sees none of the user's settings."""

    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()

    def run(self, program, *arguments, stdin="", may_fail=False, **variables):
        return self._run([installed(program), *arguments], variables, stdin, may_fail)

    def run_script(self, source):
        """JavaScript that may import the installed packages."""
        (self.project / "node_modules").symlink_to(installed("ai").parent)
        (self.project / "script.mjs").write_text(source)
        return self._run(["node", "script.mjs"], {})

    def _run(self, command, variables, stdin="", may_fail=False):
        with subprocess.Popen(
            command,
            cwd=self.project,
            env={"PATH": os.environ["PATH"], "HOME": str(self.home), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as agent:
            try:
                output, _ = agent.communicate(stdin, timeout=300)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(agent.pid, signal.SIGKILL)
        assert agent.returncode == 0 or may_fail, output
        return output


@pytest.fixture
def machine(tmp_path):
    if not is_isolated():
        pytest.skip("agents reach outward, and this run has no loopback-only network namespace")
    return Machine(tmp_path)
