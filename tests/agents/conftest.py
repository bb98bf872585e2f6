"""The real agents, with the configs of docs/use/agents.md, against the real router and a scripted engine."""

import contextlib
import os
import re
import signal
import subprocess

import pytest

from tests.support.network import is_isolated
from tests.support.paths import ROOT
from tests.support.scripted import scripted_router, write_v4_folder

INSTALLED = ROOT / ".tools" / "agents" / "node_modules"


@pytest.fixture(scope="session")
def agents_router(tmp_path_factory):
    with scripted_router(write_v4_folder(tmp_path_factory.mktemp("v4")), profile="v4") as router:
        yield router


@pytest.fixture
def backend(agents_router):
    agents_router.backend.reset()
    return agents_router.backend


@pytest.fixture(scope="session")
def documented(agents_router):
    """The page's code blocks in one language, pointed at the test's router."""
    page = (ROOT / "docs/use/agents.md").read_text().replace("http://127.0.0.1:8000", agents_router.url)
    return lambda language: re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


class Machine:
    """A fresh home and project, in which an agent sees none of the user's settings."""

    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()

    def run(self, program, *arguments, **variables):
        found = sorted(INSTALLED.glob(program), key=lambda path: len(str(path)))
        if not found:
            pytest.skip("the agents are not installed in .tools/agents: run `make install` with npm at hand")
        with subprocess.Popen(
            [found[0], *arguments],
            cwd=self.project,
            env={"PATH": os.environ["PATH"], "HOME": str(self.home), **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as agent:
            try:
                output, _ = agent.communicate(timeout=300)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(agent.pid, signal.SIGKILL)
        assert agent.returncode == 0, output
        return output


@pytest.fixture
def machine(tmp_path):
    if not is_isolated():
        pytest.skip("agents reach outward, and this run has no loopback-only network namespace")
    return Machine(tmp_path)
