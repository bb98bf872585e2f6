import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from orchestrator.cluster.environment import REPLICA
from orchestrator.cluster.folders import leave_shared_folders, make_scratch
from orchestrator.config.errors import ConfigError


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    unset = ("KUBERNETES_SERVICE_HOST", "TORCHINDUCTOR_CACHE_DIR")
    monkeypatch.setattr(os, "environ", {name: os.environ[name] for name in os.environ.keys() - unset})


def test_a_temp_folder_in_which_anyone_can_rename_is_refused(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as name:
        os.chmod(name, 0o777)
        monkeypatch.setattr(tempfile, "tempdir", name)
        with pytest.raises(ConfigError, match="set TMPDIR"):
            make_scratch()


@pytest.mark.parametrize("start", [make_scratch, leave_shared_folders])
def test_so_is_one_that_only_the_replicas_would_use(start, tmp_path, monkeypatch):
    (temp := tmp_path / "too-long-for-rays-sockets").mkdir()
    temp.chmod(0o777)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    with pytest.raises(ConfigError, match=f"everyone can write {temp};.*set TMPDIR"):
        start()
    assert not any(temp.iterdir())


@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_a_replica_leaves_a_shared_working_directory(mode, tmp_path, monkeypatch):
    tmp_path.chmod(mode)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    leave_shared_folders()
    assert Path.cwd() == (tmp_path if mode == 0o755 else Path("/"))


def test_compiled_code_is_kept_between_starts_but_never_in_a_shared_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def cache():
        leave_shared_folders()
        return Path(os.environ.pop("TORCHINDUCTOR_CACHE_DIR"))

    first = cache()
    assert cache() == first
    first.chmod(0o777)
    assert cache().stat().st_mode & 0o777 == 0o700


def test_a_replicas_child_imports_nothing_from_its_working_directory(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    subprocess.run([sys.executable, "-c", "import json"], cwd=tmp_path, env=REPLICA, check=True)
