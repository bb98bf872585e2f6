"""On vLLM's V2 runner and on SGLang, an answer goes on unchanged on another decode worker.

tests/chaos and tests/e2e/test_scaling.py show the same of the torch engine, whose answers end too soon here.
"""

import contextlib
import os
import signal
import subprocess

import pytest

from tests.support.cluster import BATON, START_SECONDS, environment, free_port
from tests.support.contract import assert_answers_outlive, deploy
from tests.support.sglang_workers import needs_sglang
from tests.support.vllm_workers import needs_vllm
from tests.support.waiting import wait_for

pytestmark = pytest.mark.full
ENGINES = [pytest.param("vllm-v2", marks=needs_vllm), pytest.param("sglang", marks=needs_sglang)]


@pytest.fixture(scope="module", params=ENGINES)
def deployment(request, tmp_path_factory):
    flags = {"decode": 2, "dashboard": True, "dashboard_port": free_port()}
    with deploy(request.param, tmp_path_factory.mktemp("model"), **flags) as baton:
        yield baton


@pytest.fixture
def baton(deployment):
    wait_for(lambda: len(deployment.workers("decode")) == 2, "two decode workers", START_SECONDS, period=0.5)
    return deployment


def each_has_an_answer(baton):
    wait_for(lambda: [row["running"] for row in baton.workers("decode")] == [1, 1], "an answer on each")


def test_an_answer_outlives_its_killed_worker(baton):
    @contextlib.contextmanager
    def kill():
        each_has_an_answer(baton)
        os.kill(baton.workers("decode")[0]["pid"], signal.SIGKILL)
        yield

    assert_answers_outlive(baton, 2, kill(), "baton_request_retries_total")


def test_an_answer_moves_from_a_leaving_worker(baton):
    @contextlib.contextmanager
    def scale_down():
        each_has_an_answer(baton)
        subprocess.run([BATON, "scale", "--decode=1", f"--url={baton.url}"], env=environment(), check=True)
        yield

    retries = baton.metric("baton_request_retries_total")
    assert_answers_outlive(baton, 2, scale_down(), "baton_migrations_total")
    assert baton.metric("baton_request_retries_total") == retries
