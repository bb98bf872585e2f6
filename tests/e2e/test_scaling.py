"""An operator's tools on a real server that has keys and Ray's dashboard."""

import http.server
import itertools
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest

from orchestrator.operations.reports import GONE_SECONDS
from tests.support.browser import Page, chromium
from tests.support.cluster import BATON, START_SECONDS, environment, free_port, serve
from tests.support.completions import body_of, complete, complete_all, prompt_of, streaming
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

KEYS = {"BATON_API_KEYS": "user-key", "BATON_ADMIN_KEY": "admin-key"}
SETTINGS = "prefill: 0\nplanner_gpus: 2\nhandoff: always\n"
NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def baton(tmp_path_factory):
    model, port = write_tiny_llama(tmp_path_factory.mktemp("llama")), free_port()
    file = tmp_path_factory.mktemp("config") / "baton.yaml"
    file.write_text(SETTINGS)
    flags = {"dashboard": True, "dashboard_port": port, "threads": 1, "config": file, "handoff": None}
    with serve(model, embedded=True, env=KEYS, served_model_name=NAME, drain_seconds=120, **flags) as baton:
        baton.http.headers["authorization"] = "Bearer admin-key"
        token = Path(environment()["RAY_AUTH_TOKEN_PATH"]).read_text()
        headers = {"authorization": f"Bearer {token}"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120) as dashboard:
            baton.dashboard, baton.file, baton.folder = dashboard, file, Path(model)
            assert (baton.workers("prefill"), target(baton, "prefill")) == ([], 0)
            grown = run(baton, "scale", "--prefill", "1", "--wait")
            assert (grown.returncode, len(baton.workers("prefill"))) == (0, 1), grown.stderr
            baton.http.post("/admin/scale", json={"release": True}).raise_for_status()
            yield baton


def deployments(baton):
    reply = baton.dashboard.get("/api/serve/applications/").raise_for_status()
    return reply.json()["applications"]["baton"]["deployments"]


def target(baton, role):
    return deployments(baton)[role]["target_num_replicas"]


def settle(baton, role, size):
    def settled():
        return len(baton.workers(role)) == size == len(deployments(baton)[role]["replicas"])

    wait_for(settled, f"{size} {role} workers", START_SECONDS, period=0.5)


def run(baton, *arguments, key="admin-key"):
    env = environment() | {"BATON_ADMIN_KEY": key}
    return subprocess.run(
        [BATON, *arguments, "--url", f"{baton.url}/v1/"], env=env, capture_output=True, text=True
    )


def test_the_dashboard_shows_each_pool_with_health_and_logs(baton):
    found = deployments(baton)
    assert {name: each["status"] for name, each in found.items()} == dict.fromkeys(
        ("router", "prefill", "decode"), "HEALTHY"
    )
    assert all(replica["log_file_path"] for each in found.values() for replica in each["replicas"])


def test_status_and_doctor_in_a_terminal(baton):
    complete(baton, prompt_of(50, "status"), 5)
    shown = run(baton, "status").stdout
    for expected in (
        NAME,
        "decode 1 of 1 ready",
        "queued    none",
        "committed",
        "MB over nixl",
        "to first token",
        baton.workers()[0]["id"],
    ):
        assert expected in shown
    doctor = run(baton, "doctor")
    assert doctor.returncode == 0, doctor.stderr
    assert "prefill pool: 1 of 1 ready" in doctor.stdout
    assert "{} -> {}: nixl: ".format(*(worker["id"] for worker in baton.workers())) in doctor.stdout


def test_a_signal_reloads_the_settings_and_restarts_nothing(baton):
    def reload(text, line):
        before = baton.log().count(line)
        baton.file.write_text(text)
        baton.process.send_signal(signal.SIGUSR1)
        wait_for(lambda: baton.log().count(line) > before, baton.log)

    def handed_off():
        before = baton.metric("baton_handoffs_total", outcome="committed")
        complete(baton, prompt_of(50, next(seeds)), 1)
        return baton.metric("baton_handoffs_total", outcome="committed") > before

    def logged():
        id = baton.http.post("/v1/completions", json=body_of(baton, [5], 1)).json()["id"]
        return lambda: baton.log().count(id)

    def planner():
        return baton.http.get("/admin/overview").json()["planner"]

    workers, seeds = [worker["id"] for worker in baton.workers()], itertools.count()
    reload(SETTINGS + "dtype: bfloat16", "dtype changed, which needs a restart")
    reload(SETTINGS + "[", "not valid YAML")
    reload("prefill: 0\nlog_level: warning\nmax_requests: 1", "Settings reloaded")
    wait_for(lambda: planner() == "off" and not handed_off(), "the new settings", period=0.3)
    assert baton.http.post("/v1/completions", json=body_of(baton, [5], 1, n=2)).status_code == 429
    quiet = logged()
    reload(SETTINGS, "Settings reloaded")
    wait_for(lambda: planner() == "on" and handed_off(), "the first settings", period=0.3)
    loud = logged()
    wait_for(lambda: loud() >= 2, "lines from the router and the worker")
    assert (quiet(), [worker["id"] for worker in baton.workers()]) == (0, workers)


def test_a_stopped_worker_is_listed_as_unready_and_keeps_its_counters(baton):
    complete(baton, prompt_of(50, "stopped"), 5)
    (worker,), before = baton.workers("prefill"), baton.metric("baton_prompt_tokens_total")
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as threads:
            shown = threads.submit(run, baton, "status")
            after = threads.submit(baton.metric, "baton_prompt_tokens_total")
            unready = baton.http.get("/status").json()["unready"]
    finally:
        with suppress(ProcessLookupError):  # Serve may have replaced it.
            os.kill(worker["pid"], signal.SIGCONT)
    assert [(row["id"], row["state"]) for row in unready] == [(worker["id"], "unresponsive")]
    assert after.result() == before > 0
    assert "prefill 0 of 1 ready" in shown.result().stdout
    assert f"{worker['id']} is unresponsive: it did not answer" in shown.result().stdout
    wait_for(lambda: baton.workers("prefill"), "the prefill worker", START_SECONDS)


def test_scaling_needs_the_admin_key(baton):
    refused = run(baton, "scale", "--decode", "2", key="user-key")
    assert (refused.returncode, "needs the admin key" in refused.stderr) == (2, True)
    for method, route in (("GET", "overview"), ("POST", "scale"), ("POST", "checkup")):
        assert httpx.request(method, f"{baton.url}/admin/{route}", json={"decode": 2}).status_code == 401
    assert target(baton, "decode") == 1


def test_the_page_and_its_buttons_in_a_browser(baton):
    with chromium() as browser:
        page = Page(browser)
        find, click, shows = page.find, page.click, partial(page.shows, seconds=START_SECONDS)
        browser.get(baton.url)
        page.give_key("user-key")
        shows("#key-problem", "That is an API key")
        page.give_key("admin-key")
        shows("#summary", "Baton can serve")
        shows("#model", NAME)
        shows("#decode", "0 requests queued")
        shows("#workers", baton.workers("decode")[0]["id"])
        shows("#workers", socket.gethostname())
        for pool in deployments(baton).values():
            shows("#workers", pool["replicas"][0]["replica_id"])
        complete(baton, prompt_of(50, "page"), 20)
        shows("#token_gap", "median")
        shows("#handoffs", "over nixl")
        assert not find("#decode [data-step='-1']").is_enabled()
        page.emulate(360)
        assert (page.cut_off(360), page.faint()) == ([], [])
        page.emulate(1140)

        worker = baton.workers("prefill")[0]
        os.kill(worker["pid"], signal.SIGSTOP)
        try:
            shows("#problems", "is unresponsive: it did not answer")
            assert "unresponsive" in page.text("#workers")
            assert "0 of 1 ready" in page.text("#prefill")
        finally:
            with suppress(ProcessLookupError):
                os.kill(worker["pid"], signal.SIGCONT)

        click("#prefill [data-step='-1']")
        shows("#prefill", "of 0 ready")
        shows("#planner", "held")
        assert target(baton, "prefill") == 0
        complete(baton, prompt_of(50, "no prefill"), 5)
        click("#prefill [data-step='1']")
        shows("#prefill", "1 of 1 ready")
        click("#release")
        shows("#planner .figure", "on")

        # Another origin, although its page knows the key.
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
            threading.Thread(target=other.serve_forever, daemon=True).start()
            browser.get(f"http://127.0.0.1:{other.server_port}/")
            script = """const [url, done] = arguments, post = {method: "POST", body: '{"decode": 2}'};
                Promise.allSettled([fetch(url, {...post, mode: "no-cors"}),
                    fetch(url, {...post, headers: {authorization: "Bearer admin-key"}}),
                ]).then(() => done())"""
            browser.execute_async_script(script, f"{baton.url}/admin/scale")
            other.shutdown()
        assert baton.metric("baton_denied_requests_total", reason="cross_origin") == 2
        assert target(baton, "decode") == 1
    settle(baton, "prefill", 1)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_both_pools_go_1_3_1_under_load_with_no_stream_cut_or_changed(baton):
    sampled, length = {"temperature": 1, "seed": 5}, 400
    prompts = [prompt_of(30 + 7 * n, n) for n in range(6)]
    expected = [complete(baton, prompt, length, **sampled).tokens for prompt in prompts]
    stop = threading.Event()

    def client(n):
        for turn in itertools.count():
            with streaming(baton, prompts[n], length, cache_salt=f"turn {turn}", **sampled) as stream:
                assert list(stream) == expected[n]
            if stop.is_set():
                return

    def all_have_worked(role):
        return all(baton.metric("baton_prompt_tokens_total", worker=w["id"]) for w in baton.workers(role))

    with ThreadPoolExecutor(len(prompts)) as pool:
        clients = [pool.submit(client, n) for n in range(len(prompts))]
        try:
            assert run(baton, "scale", "--prefill", "3", "--decode", "3").returncode == 0
            for role in ("decode", "prefill"):
                settle(baton, role, 3)
                wait_for(
                    lambda role=role: all_have_worked(role), f"work on all of {role}", START_SECONDS, 0.5
                )
            for role in ("decode", "prefill"):
                path = f"/api/v1/applications/baton/deployments/{role}/scale"
                baton.dashboard.post(path, json={"target_num_replicas": 1}).raise_for_status()
                settle(baton, role, 1)
        finally:
            stop.set()
        for each in clients:
            each.result()
    assert baton.metric("baton_migrations_total") > 0
    assert baton.metric("baton_request_retries_total") == 0
    baton.wait_idle()


@pytest.mark.full
def test_the_planner_brings_released_pools_back_within_its_budget(baton):
    assert "planner: held" in run(baton, "scale", "--decode", "2").stdout
    assert target(baton, "decode") == 2
    assert "planner: on" in run(baton, "scale", "--release").stdout
    wait_for(lambda: target(baton, "decode") == 1, "the planner", period=0.5)


@pytest.mark.full
def test_waiting_and_the_doctor_name_the_cause_of_a_failed_start(baton):
    weights = baton.folder / "model.safetensors"
    away = weights.rename(weights.with_suffix(".away"))
    try:
        failed, doctor = run(baton, "scale", "--decode", "2", "--wait"), run(baton, "doctor")
    finally:
        away.rename(weights)
    assert (failed.returncode, doctor.returncode) == (1, 1)
    assert "a decode worker failed to start" in failed.stderr and "safetensors" in failed.stderr
    assert "decode pool: 1 of 2 ready" in doctor.stdout and "safetensors" in doctor.stdout
    assert run(baton, "scale", "--decode", "1", "--wait").returncode == 0
    assert len(deployments(baton)["decode"]["replicas"]) == 1


@pytest.fixture
def page(baton):
    with chromium() as browser:
        browser.get(baton.url)
        page = Page(browser)
        page.give_key("admin-key")
        page.shows("#summary", "Baton can serve")
        yield page


@pytest.mark.full
def test_the_pages_totals_stay_when_a_pool_shrinks_although_nobody_looked(baton):
    def overview():
        return baton.http.get("/admin/overview").json()

    before = overview()
    assert run(baton, "scale", "--decode", "2", "--wait").returncode == 0
    for turn in itertools.count(1):
        complete_all(baton, [prompt_of(50, f"shrink {turn} {n}") for n in range(4)], 20)
        if all(baton.metric("baton_handoffs_total", worker=each["id"]) for each in baton.workers("decode")):
            break
    path = "/api/v1/applications/baton/deployments/decode/scale"
    baton.dashboard.post(path, json={"target_num_replicas": 1}).raise_for_status()
    settle(baton, "decode", 1)
    time.sleep(GONE_SECONDS)
    after = overview()
    assert after["handoffs"]["committed"] == before["handoffs"].get("committed", 0) + 4 * turn
    assert {each["id"] for each in after["lost"]} <= {each["id"] for each in before["lost"]}


@pytest.mark.full
def test_the_page_says_since_when_rays_dashboard_is_silent(baton, page):
    family = psutil.Process(baton.process.pid).children(recursive=True)
    (dashboard,) = [each for each in family if "dashboard/dashboard.py" in " ".join(each.cmdline())]
    dashboard.suspend()
    try:
        page.shows("#pools-note", "no answer since")
        assert page.is_dimmed("#decode") and page.enabled_buttons() == []
        assert "Ray's dashboard has not answered" in run(baton, "status").stdout
    finally:
        dashboard.resume()
    wait_for(page.enabled_buttons, "the buttons")


@pytest.mark.full
def test_the_page_names_the_cause_of_a_failed_start_and_of_a_lost_worker(baton, page):
    weights, (worker,) = baton.folder / "model.safetensors", baton.workers("decode")
    handoffs, away = page.text("#handoffs"), weights.rename(weights.with_suffix(".away"))
    try:
        page.click("#decode [data-step='1']")
        page.shows("#problems", "safetensors", START_SECONDS)
        assert "A decode worker failed to start" in page.text("#problems") and "warning" in page.text(
            "#summary"
        )
        page.click("#decode [data-step='-1']")
        settle(baton, "decode", 1)
        os.kill(worker["pid"], signal.SIGKILL)
        page.shows("#summary", "Baton cannot serve: no decode worker is ready.")
        page.shows("#problems", f"{worker['id']} on {socket.gethostname()} was lost")
        page.shows("#problems", "safetensors", 90)
        assert page.text("#handoffs") == handoffs
    finally:
        away.rename(weights)
    page.shows("#summary", "Baton can serve", START_SECONDS)
