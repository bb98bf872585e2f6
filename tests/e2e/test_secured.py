"""One `baton serve` with keys, TLS, tracing and two routers."""

from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.certificates import write_tls
from tests.support.cluster import environment, free_port, serve
from tests.support.collector import collector
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

pytestmark = pytest.mark.full

KEY, ADMIN = "sk-hunter2-user", "sk-hunter2-admin"
BODY = {"prompt": "my hunter2 words " * 3, "max_tokens": 3}


def dashboard_text(port):
    token = Path(environment()["RAY_AUTH_TOKEN_PATH"]).read_text()
    headers = {"authorization": f"Bearer {token}"}
    lists = [f"v0/{kind}?detail=1" for kind in ("actors", "tasks", "runtime_envs")]
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}/api/", headers=headers, trust_env=False, timeout=120
    ) as http:
        return "".join(
            http.get(path).raise_for_status().text for path in ("serve/applications/", "jobs/", *lists)
        )


def edit_keys_under_a_stream(baton, keys):
    def call(key, path="/v1/completions", body=BODY):
        """On a new connection, to reach any router."""
        method, headers = "POST" if body else "GET", {"x-api-key": key, "x-request-id": "mine"}
        return httpx.request(
            method, baton.url + path, json=body, headers=headers, trust_env=False, timeout=120
        )

    def statuses(key):
        return {call(key, "/v1/models", None).status_code for _ in range(12)}

    long = BODY | {"max_tokens": 900, "ignore_eos": True, "stream": True}
    with baton.http.stream(
        "POST", "/v1/completions", json=long, headers={"x-api-key": "sk-hunter2-old"}
    ) as stream:
        keys.write_bytes(b"\xef\xbb\xbfkeys:\r\n- name: new\r\n  key: 007\r\n  tokens_per_minute: 1\r\n")
        wait_for(lambda: baton.log().count("added ['new']; removed ['old']") == 2, baton.log)
        assert (statuses("sk-hunter2-old"), statuses("007")) == ({401}, {200})
        assert b'"finish_reason":"length"' in stream.read()
    replies = [call("007") for _ in range(8)]
    assert sum(reply.status_code == 200 for reply in replies) in (1, 2), "once on each router"
    refused = {reply.headers["x-request-id"] for reply in replies if reply.status_code == 429}

    def listed():
        requests = call(ADMIN, "/admin/requests", None).json()["requests"]
        return {
            each["id"]
            for each in requests
            if (each["key"], each["caller_id"], each["status"]) == ("new", "mine", 429)
        }

    wait_for(lambda: all(listed() == refused for _ in range(8)), "both routers' refusals from each")
    assert baton.metric("baton_key_tokens_total", key="old", kind="output") == 900
    keys.write_text("keys:\n- name: hunter\n\tkey: sk-hunter2\n")
    wait_for(lambda: baton.metric("baton_keys_file_broken") == 2, baton.log)
    wait_for(lambda: "keys.yaml, line 3" in baton.log(), baton.log)
    assert statuses("007") == {200}


def test_a_secured_deployment(tmp_path):
    """The secrets are in a file, so no replica can have them from its variables, as with --address."""
    config = tmp_path / "baton.yaml"
    config.write_text(f"api_keys: [{KEY}]\nadmin_key: {ADMIN}\ntls_dir: {write_tls(tmp_path / 'tls')}\n")
    model = write_tiny_llama(tmp_path / "model")
    keys = tmp_path / "keys.yaml"
    keys.write_text("keys: [{name: old, key: sk-hunter2-old}]")
    flags = {
        "keys_file": keys,
        "config": config,
        "routers": 2,
        "cache_tokens": 1024,
        "dashboard": True,
        "dashboard_port": free_port(),
    }
    with (
        collector() as (environ, spans),
        serve(model, embedded=True, env=environ, **flags) as baton,
    ):
        assert baton.http.post("/v1/completions", json=BODY).status_code == 401
        calls = [baton.http.get("/status", headers={"x-api-key": key}) for key in ("", KEY, ADMIN)]
        assert [call.status_code for call in calls] == [401, 403, 200]

        # A new connection for each, so that the kernel spreads them over the routers.
        fresh = {"headers": {"x-api-key": KEY}, "trust_env": False, "timeout": 120}
        ids = [httpx.post(f"{baton.url}/v1/completions", json=BODY, **fresh).json()["id"] for _ in range(12)]
        wait_for(lambda: baton.metric("baton_requests_total", status="200") == 12, "both routers' counts")
        assert baton.metric("baton_handoffs_total", outcome="committed") >= 1
        wait_for(lambda: baton.log().count(ids[0]) == 3, lambda: f"three hops in:\n{baton.log()}")

        edit_keys_under_a_stream(baton, keys)

        commands = [" ".join(child.cmdline()) for child in psutil.Process(baton.process.pid).children()]
        assert any("cluster.driver" in command for command in commands)
        assert "hunter2" not in " ".join(commands) + baton.log()
        shown = dashboard_text(flags["dashboard_port"])
        assert "ServeReplica:baton:router" in shown
        assert "sk-hunter2" not in shown
    (first,) = {span.trace for span in spans if span.attributes.get("baton.request_id") == ids[0]}
    services = {span.service for span in spans if span.trace == first}
    assert services == {"baton-router", "baton-decode", "baton-prefill"}
