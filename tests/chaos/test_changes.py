"""A Serve config that changes while clients are being answered."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from orchestrator.operations.samples import Samples
from tests.support.cluster import START_SECONDS, Endpoint, free_port, ray_environment, serve, shared_ray
from tests.support.completions import complete, prompt_of, streaming
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

# What the dashboard does with a Serve config. It takes one from each line, and deletes the last at the end.
DEPLOYER = """
import sys
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema
from orchestrator.cluster.connect import join_ray
join_ray(sys.argv[1])
serve.start(proxy_location="Disabled")
for line in sys.stdin:
    _get_global_client().deploy_apps(ServeDeploySchema.model_validate_json(line))
serve.delete("declared")
"""
SAMPLED = {"temperature": 1, "seed": 5}


class Declared(Endpoint):
    def __init__(self, deployer, model, **args):
        port = free_port()
        super().__init__(port, "test")
        # A connection for each request, so that each goes to any of the routers.
        self.http.headers["connection"] = "close"
        self._deployer = deployer
        self.pools = []
        """Serve's options for them."""
        self._args = {"model": str(model), "served_model_name": "test", "port": port, "threads": 1, **args}

    def deploy(self, live, **args):
        application = {
            "name": "declared",
            "import_path": "orchestrator.cluster.application:build",
            "route_prefix": None,
            "args": self._args | args,
            "deployments": [{"name": "router", "user_config": live}, *self.pools],
        }
        print(json.dumps({"applications": [application]}), file=self._deployer.stdin, flush=True)

    def wait_for_workers(self, count, none_of=()):
        def found():
            with contextlib.suppress(httpx.TransportError):
                status = self.http.get("/status").json()
                pids = {worker["pid"] for worker in status["workers"]}
                return len(pids) == count and not status["unready"] and pids.isdisjoint(none_of)

        wait_for(found, f"{count} new workers", START_SECONDS, period=0.5)

    def routers(self):
        """Their processes."""
        port = self._args["port"]
        return {c.pid for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == port}

    def processes(self):
        return self.routers() | {worker["pid"] for worker in self.workers()}


@contextlib.contextmanager
def declared(model, **args):
    command = [sys.executable, "-c", DEPLOYER, shared_ray()]
    with subprocess.Popen(command, env=ray_environment(), stdin=subprocess.PIPE, text=True) as deployer:
        yield Declared(deployer, model, **args)


@contextlib.contextmanager
def load(baton, clients, length):
    """Each answer must be that of the quiet server, with no refusal and no broken connection."""
    prompts, stop = [prompt_of(30 + 7 * n, n) for n in range(clients)], threading.Event()
    expected = [complete(baton, prompt, length, **SAMPLED).tokens for prompt in prompts]

    def client(n):
        for turn in itertools.count(1):
            with streaming(baton, prompts[n], length, cache_salt=f"turn {turn}", **SAMPLED) as stream:
                assert list(stream) == expected[n]
            if stop.is_set():
                return turn

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, n) for n in range(clients)]
        try:
            yield
        finally:
            stop.set()
        assert all(each.result() > 1 for each in running)


def roll(baton, workers, live):
    """Replaces every replica, and waits until the old ones have ended."""
    old = baton.processes()
    baton.deploy(live, chunk_tokens=128)
    baton.wait_for_workers(workers, none_of=old)
    wait_for(lambda: not any(map(psutil.pid_exists, old)), "the old replicas to end", START_SECONDS, 0.5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def test_live_settings_restart_nothing_and_a_rolling_change_loses_no_request(model):
    def answers_to(name):
        return baton.http.get(f"/v1/models/{name}").status_code == 200

    with declared(model, prefill=0, cache_tokens=2048, drain_seconds=120) as baton:
        baton.deploy({"model_alias": "first"})
        baton.wait_for_workers(1)
        assert answers_to("first")
        before = baton.processes()
        with load(baton, clients=2, length=100):
            baton.deploy({"max_requests": 0})
            baton.deploy({"model_alias": "second"})
            wait_for(lambda: answers_to("second"), "the new alias", START_SECONDS, period=0.2)
            assert (answers_to("first"), baton.processes()) == (False, before)
            roll(baton, 1, {"model_alias": "second"})
        assert answers_to("second")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_two_routers_count_each_others_traffic_and_roll_with_both_pools(model):
    def overviews():
        seen = [baton.http.get("/admin/overview").json() for _ in range(20)]
        return {each["pid"]: each for each in seen}.values()

    def first_tokens():
        return Samples(baton.http.get("/metrics").text).total("baton_time_to_first_token_seconds_count")

    args = {"routers": 2, "decode": 2, "handoff": "always", "max_sequences": 1, "cache_tokens": 4096}
    with declared(model, drain_seconds=120, **args) as baton:
        # As on GPUs, each worker stops before its successor starts.
        baton.pools = [{"name": role, "max_surge_percent": 0} for role in ("prefill", "decode")]
        baton.deploy({})
        baton.wait_for_workers(3)
        wait_for(lambda: len(baton.routers()) == 2, "both routers", START_SECONDS, period=0.5)
        with load(baton, clients=8, length=100):
            wait_for(lambda: any(each["queued"]["decode"] for each in overviews()), "a queue")
            roll(baton, 3, {})
        wait_for(
            lambda: [each["first_token"]["tokens"] >= first_tokens() for each in overviews()] == [True] * 2,
            "each router to count the requests of both",
        )
        assert baton.metric("baton_handoffs_total", outcome="committed")
        baton.wait_idle()


@pytest.mark.full
def test_a_replicas_log_is_rotated(model):
    limits = {"RAY_ROTATION_MAX_BYTES": "2000", "RAY_ROTATION_BACKUP_COUNT": "2"}
    with serve(model, prefill=0, cache_tokens=512, env=limits) as baton:
        for seed in range(100):
            complete(baton, prompt_of(10, seed), 1)
        (worker,) = baton.workers()
        opened = psutil.Process(worker["pid"]).open_files()
        (log,) = {Path(each.path) for each in opened if each.path.endswith(".err") and "worker-" in each.path}
        sizes = [each.stat().st_size for each in log.parent.glob(f"{log.stem}*err*")]
    assert len(sizes) == 3 and max(sizes) <= 2000
