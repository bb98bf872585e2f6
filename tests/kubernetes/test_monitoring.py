"""The dashboard and the alerts, run by a real Prometheus that scrapes a real router and workers."""

import asyncio
import contextlib
import json
import re
import subprocess

import httpx
import pytest

from orchestrator.api import metrics
from orchestrator.api.app import create_app
from orchestrator.chat.events import MalformedKind
from orchestrator.cluster.http import HttpServer
from orchestrator.config.settings import Config
from orchestrator.routing.dispatcher import Dispatcher
from tests.kubernetes.chart import EVERYTHING, Release, tool
from tests.support.cluster import free_port
from tests.support.completions import prompt_of
from tests.support.network import require_isolation
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for
from workers.server.worker import start_worker


@pytest.fixture
async def router(tmp_path):
    """A client of a router that has refused a request. Its prefill worker lacks NIXL."""
    require_isolation()
    model = str(write_tiny_llama(tmp_path / "model"))
    config = Config(
        model=model,
        cache_tokens=2048,
        host_cache_gib=0.1,
        port=free_port(),
        api_keys="key-of-the-test-0123456789",
    )
    async with contextlib.AsyncExitStack() as stack:
        dispatcher = Dispatcher(max_requests=8, pools=config.pools)
        stack.push_async_callback(dispatcher.close)
        server = HttpServer(create_app(dispatcher, config.api()), config.host, config.port, 0)
        stack.push_async_callback(server.stop)
        headers = {"x-api-key": config.api_keys.get_secret_value()}
        http = httpx.Client(base_url=f"http://127.0.0.1:{config.port}", headers=headers, trust_env=False)
        stack.enter_context(http).timeout = 300
        assert (await asyncio.to_thread(complete, http, 0)).status_code == 503
        workers = {}
        for role, transport in (("prefill", "grpc"), ("decode", "auto")):
            settings = config.model_copy(update={"transport": transport})
            worker = await start_worker(settings.worker(role, host="127.0.0.1", threads=1))
            stack.push_async_callback(worker.stop)
            workers[worker.id] = worker.address
        await dispatcher.follow(workers)
        await asyncio.to_thread(wait_for, lambda: dispatcher.ready, "the router")
        yield http


def complete(http, seed):
    body = {"prompt": prompt_of(200, seed), "max_tokens": 3, "ignore_eos": True}
    return http.post("/v1/completions", json=body)


@contextlib.contextmanager
def prometheus(folder, release, target):
    """Yields a function that calls its API. It does not start on rules that it cannot parse."""
    (endpoint,) = release.one("PodMonitor")["spec"]["podMetricsEndpoints"]
    (relabeling,) = endpoint["relabelings"]
    job = {"job_name": relabeling["replacement"], "static_configs": [{"targets": [target]}]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [job | {"metrics_path": endpoint["path"]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    (folder / "rules.json").write_text(json.dumps(release.one("PrometheusRule")["spec"]))
    address = f"127.0.0.1:{free_port()}"
    with (
        subprocess.Popen([tool("prometheus"), f"--web.listen-address={address}"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):

        def ready():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return http.get("/-/ready").is_success

        try:
            wait_for(ready, "Prometheus", seconds=300)
            yield lambda path, **query: http.get(f"/api/v1/{path}", params=query).raise_for_status().json()
        finally:
            process.kill()


async def test_every_query_finds_its_metrics_and_tcp_raises_the_alert(router, tmp_path):
    await asyncio.to_thread(check, router, tmp_path)


def check(router, folder):
    release = Release(EVERYTHING)
    dashboard = json.loads(release.one("ConfigMap")["data"]["baton.json"])
    panels = [
        target["expr"].replace("$job", "default/baton").replace("$__rate_interval", "5m")
        for panel in dashboard["panels"]
        for target in panel.get("targets", ())
    ]
    (group,) = release.one("PrometheusRule")["spec"]["groups"]
    alerts = [rule["expr"] for rule in group["rules"]]
    named = " ".join([*panels, *alerts, *(each["query"] for each in dashboard["templating"]["list"])])
    selectors = set(re.findall(r"baton_\w+(?:\{.*?\})?", named))

    # These series begin with their first event, and a random model writes no tool call.
    assert router.get("/v1/models", headers={"x-api-key": "wrong"}).status_code == 401
    metrics.MALFORMED_TURNS.labels(next(iter(MalformedKind)))

    with prometheus(folder, release, router.base_url.netloc.decode()) as api:

        def empty(queries):
            return [query for query in queries if not api("query", query=query)["data"]["result"]]

        def firing():
            found = api("alerts")["data"]["alerts"]
            return {alert["labels"]["alertname"] for alert in found if alert["state"] == "firing"}

        scraped = ['count_over_time(baton_tcp_fallbacks_total{role="decode"}[5m]) > 2']
        wait_for(lambda: not empty(scraped), "three scrapes", seconds=300, period=0.25)
        assert not firing()
        complete(router, 1).raise_for_status()
        assert wait_for(firing, "an alert", seconds=300, period=0.25) == {"BatonTcpFallback"}

        queries = [*selectors, *panels]
        wait_for(lambda: not empty(queries), lambda: f"data for {empty(queries)}", period=0.5)
        (loaded,) = api("rules")["data"]["groups"]
        assert [rule["health"] for rule in loaded["rules"]] == ["ok"] * len(alerts)
        for label in re.findall(r"\{\{(\w+)\}\}|\$labels\.(\w+)", json.dumps([dashboard, group])):
            assert "".join(label) in api("labels")["data"]
