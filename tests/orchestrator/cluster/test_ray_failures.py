"""What `baton serve` does when one of its embedded Ray's own processes is killed."""

import re
import shutil
import time
from pathlib import Path

import psutil
import pytest

from orchestrator.cluster.supervisor import session_members
from tests.support.cluster import free_port, serve
from tests.support.completions import complete, prompt_of
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

pytestmark = pytest.mark.full

# A part of each one's command line.
DISPENSABLE = ["log_monitor.py", "autoscaler/", "dashboard/dashboard.py"]
ESSENTIAL = ["raylet/raylet", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "gcs/gcs_server"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def kill(baton, part):
    processes = psutil.Process(baton.process.pid).children(recursive=True)
    commands = {
        process: " ".join(process.cmdline()[:3]) for process in processes if process.status() != "zombie"
    }
    victims = [process for process, command in commands.items() if part in command]
    assert len(victims) == 1, list(commands.values())
    victims[0].kill()


def test_requests_go_on_without_rays_monitors_and_dashboard(model):
    options = {"dashboard": True, "dashboard_port": free_port(), "cache_tokens": 256, "prefill": 0}
    with serve(model, embedded=True, **options) as baton:
        expected = complete(baton, prompt_of(40, 0), 8).tokens
        (worker,) = baton.workers()
        for part in DISPENSABLE:
            kill(baton, part)
            for _ in range(6):
                time.sleep(1)
                assert complete(baton, prompt_of(40, 0), 8).tokens == expected, part
        assert [row["pid"] for row in baton.workers()] == [worker["pid"]]
        assert baton.stop() == 0


def test_without_the_fork_servers_workers_go_on_and_are_replaced(model):
    with serve(model, embedded=True, prefill=0, cache_tokens=256) as baton:
        expected = complete(baton, prompt_of(40, 0), 8).tokens
        (worker,) = baton.workers()
        kill(baton, "fork server (ray)")  # The other ends with it.
        time.sleep(3)  # Ray's workers look for their raylet every second.
        assert complete(baton, prompt_of(40, 0), 8).tokens == expected
        assert [row["pid"] for row in baton.workers()] == [worker["pid"]]
        psutil.Process(worker["pid"]).kill()
        wait_for(lambda: {row["pid"] for row in baton.workers()} - {worker["pid"]}, "a new worker", 200, 0.5)
        assert complete(baton, prompt_of(40, 0), 8).tokens == expected


@pytest.mark.parametrize("part", ESSENTIAL)
def test_without_an_essential_process_it_says_so_and_leaves_nothing_running(model, part):
    with serve(model, embedded=True, prefill=0, cache_tokens=256) as baton:
        (driver,) = psutil.Process(baton.process.pid).children()
        scratch = Path(driver.cmdline()[-1])
        kill(baton, part)
        started = time.monotonic()
        assert baton.process.wait(180) == 1
        print(f"ended after {time.monotonic() - started:.0f} s")
        assert session_members(driver.pid) == []
        assert re.search(r"^baton: .*Ray", baton.log(), re.MULTILINE)
        assert f"Ray's logs are in {scratch}" in baton.log()
    shutil.rmtree(scratch)
