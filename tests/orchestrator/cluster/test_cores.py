import contextlib
import os
import signal

import psutil
import pytest

from orchestrator.cluster.application import build
from orchestrator.cluster.preflight import preflight
from orchestrator.cluster.resources import worker_threads
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from orchestrator.config.sources import load_config
from tests.support.cluster import serve
from tests.support.completions import complete, prompt_of
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

CORES = sorted(os.sched_getaffinity(0))


def test_each_pool_shares_its_own_cores():
    config = Config(prefill=2, decode=3, prefill_cores=10)
    assert [worker_threads(config, role, {"CPU": 16}) for role in config.pools] == [5, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefill": 0}, "needs prefill workers"),
        ({"address": "auto"}, "needs the Ray that baton serve starts"),
    ],
)
def test_cores_that_no_worker_would_get_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"prefill_cores": 1, **settings}, {}, None)


def test_a_serve_config_cannot_reserve_cores():
    with pytest.raises(ConfigError, match="remove it from the args"):
        build({"prefill_cores": 1})


def test_one_core_must_be_left():
    with pytest.raises(ConfigError, match=f"leaves none of the {len(CORES)} here"):
        preflight(Config(prefill_cores=len(CORES)))


@pytest.mark.full
@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_only_prefill_workers_run_on_the_reserved_cores_and_so_do_their_successors(tmp_path):
    def assert_placed():
        (prefill,) = baton.workers("prefill")
        complete(baton, prompt_of(40, prefill["id"]), 2)
        for process in psutil.Process(baton.process.pid).children(recursive=True):
            used = set()
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in process.threads():
                    used |= os.sched_getaffinity(thread.id)
                assert used == set(CORES[-1:] if process.pid == prefill["pid"] else CORES[:-1]), process
        return prefill["pid"]

    with serve(write_tiny_llama(tmp_path), embedded=True, prefill_cores=1, cache_tokens=1024) as baton:
        os.kill(first := assert_placed(), signal.SIGKILL)
        wait_for(lambda: any(row["pid"] != first for row in baton.workers("prefill")), "a successor", 120)
        assert_placed()
