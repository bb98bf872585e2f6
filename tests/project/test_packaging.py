"""The package works away from the checkout. Dependencies come from the test environment."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

PACKAGES = ["orchestrator", "workers", "transfer", "protos"]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.full)])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    project = folder / "project"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, project / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if request.param == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, project], check=True)
        (requirement,) = folder.glob("baton_serve-*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
            subprocess.run([*git, *command], check=True)
        requirement = f"git+{project.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", folder / "site", requirement], check=True)
    return folder / "site"


def test_every_file_is_installed(site):
    def files(root):
        paths = (path for package in PACKAGES for path in (root / package).rglob("*"))
        return {path.relative_to(root) for path in paths if path.is_file() and path.suffix != ".pyc"}

    assert files(site) == files(ROOT)


def test_the_command_runs_from_the_installed_copy(site, tmp_path):
    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert run(sys.executable, "-c", "import orchestrator; print(orchestrator.__file__)").startswith(
        str(site)
    )
    run(site / "bin" / "baton", "tiny-model", "v4", "tiny")
    assert "index_k" in run(site / "bin" / "baton", "layout", "tiny")
