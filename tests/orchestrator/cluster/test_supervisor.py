"""The driver starts before the settings are checked, and must not outlive a check that fails."""

import subprocess
import sys

import psutil
import pytest

from orchestrator.cluster import supervisor
from orchestrator.cluster.folders import make_scratch
from orchestrator.config.errors import ConfigError


@pytest.mark.parametrize("error", [ConfigError, KeyboardInterrupt])
def test_a_check_that_fails_leaves_no_driver_and_no_folder(error, monkeypatch):
    scratch = make_scratch()
    monkeypatch.setattr(supervisor, "make_scratch", lambda: scratch)
    others, drivers = set(psutil.Process().children()), []

    def check():
        drivers.extend(set(psutil.Process().children()) - others)
        raise error

    with pytest.raises(error):
        supervisor.supervise(check, dict, embedded=True)
    assert [driver.is_running() for driver in drivers] == [False]
    assert not scratch.exists()


@pytest.mark.full
def test_a_driver_that_gets_no_settings_ends_quietly_and_removes_its_folder():
    scratch = make_scratch()
    command = [sys.executable, "-c", supervisor._RUN_DRIVER, scratch]
    ended = subprocess.run(command, input=b"", capture_output=True, check=False)
    assert (ended.returncode, b"Traceback" in ended.stderr) == (0, False)
    assert not scratch.exists()
