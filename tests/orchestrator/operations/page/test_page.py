"""The status page in Chromium, before two real routers and real workers. `tests/e2e/test_scaling.py` has the
short pass, and what needs Ray itself."""

import itertools
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support.browser import Page, chromium
from tests.support.cluster import BATON
from tests.support.completions import body_of, complete, prompt_of
from tests.support.rayless import HOST, Dashboard, Process, Router, http_server
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

pytestmark = pytest.mark.full

MORE, FEWER = "#decode [data-step='1']", "#prefill [data-step='-1']"
HOSTILE = "<img/src=x/onerror=alert(1)>"
NO_WEIGHTS = f"A replica failed to start:\nCheckpointError: /{'long/' * 20}{HOSTILE} has no safetensors file"
SILENCE = re.compile(r"no answer since \d\d:\d\d:\d\d")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, dashboard = tmp_path_factory.mktemp("server"), Dashboard()
    settings = {"model": str(write_tiny_llama(folder / "model")), "served_model_name": "test"}
    settings |= {"transport": "grpc", "handoff": "always", "cache_tokens": 4096, "host_cache_gib": 0.01}
    settings |= {"api_keys": "user-key", "admin_key": "admin-key", "max_requests": 4}
    with ExitStack() as started:
        port = started.enter_context(http_server(dashboard.answer))
        workers = Process("workers", str(folder), settings)
        routers = [Router(folder, settings, port) for _ in range(2)]
        for each in (workers, *routers):
            started.callback(each.kill)
        browser = started.enter_context(chromium())
        for each in routers:
            each.wait_until_ready()
        yield SimpleNamespace(
            workers=workers, routers=routers, router=routers[0], dashboard=dashboard, page=Page(browser)
        )


@pytest.fixture
def locked(server):
    """The page in a new tab, which has no key."""
    browser, first = server.page.browser, server.page.browser.current_window_handle
    server.dashboard.reset()
    browser.switch_to.new_window("tab")
    browser.get(server.router.url)
    yield server.page
    server.dashboard.awake.set()
    faults = [entry for entry in browser.get_log("browser") if entry["source"] != "network"]
    browser.close()
    browser.switch_to.window(first)
    assert faults == []


@pytest.fixture
def page(locked):
    locked.give_key("admin-key")
    locked.shows("#summary", "Baton can serve")
    return locked


@contextmanager
def offline(page):
    page.browser.set_network_conditions(offline=True, latency=0, throughput=-1)
    try:
        yield
    finally:
        page.browser.delete_network_conditions()


@contextmanager
def proxy(routers):
    """Takes turns between the routers, under the path /baton. Yields its URL and the calls it passed."""
    turns, passed = {}, []

    def answer(request, body):
        if not request.path.startswith("/baton"):
            return 404, b"Not here", {}
        path = request.path.removeprefix("/baton") or "/"
        router = next(turns.setdefault(path, itertools.cycle(routers)))
        try:
            reply = httpx.request(
                request.command, router.url + path, content=body, headers=dict(request.headers), timeout=30
            )
        except httpx.TransportError:
            return 502, b"<h1>Bad Gateway</h1>", {"content-type": "text/html"}
        passed.append((router, path))
        return reply.status_code, reply.content, reply.headers

    with http_server(answer) as port:
        yield f"http://127.0.0.1:{port}/baton", passed


def assert_silent(page):
    page.shows("#summary", "no answer since", seconds=15)
    assert SILENCE.search(page.text("#summary")) and "No answer" in page.browser.title
    assert page.is_dimmed("main") and page.enabled_buttons() == []
    assert "1 of 1 ready" in page.text("#decode") and "fetch" not in page.text("body")


def assert_recovers(page):
    page.shows("#summary", "Baton can serve")
    wait_for(page.enabled_buttons, "the buttons")
    assert not page.is_dimmed("main") and not page.is_dimmed("#decode")
    wait_for(lambda: not re.search("no answer|resized", page.text("body"), re.IGNORECASE), "no message", 10)


def test_behind_a_proxy_both_routers_and_the_terminal_give_the_same_figures(server, locked):
    page, figures = locked, "#charts .legend, #errors .figure, #cache .figure, #handoffs"

    def shown():
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)"
        return page.browser.execute_script(script, figures)

    def overviews(passed):
        return [router for router, path in passed if path == "/admin/overview"]

    before = server.router.http.get("/admin/overview").json()["history"]["window"]
    for n in range(10):
        complete(server.routers[n % 2], prompt_of(200, n // 2), 20)
    assert server.routers[1].http.post("/v1/completions", json={"prompt": 5}).status_code == 400
    with proxy(server.routers) as (url, passed):
        page.browser.get(url)
        page.give_key("admin-key")
        tokens, requests = before["output_tokens"] + 200, before["requests"] + 11
        page.shows("#throughput", f"{tokens:,} output tokens, {requests} requests")
        time.sleep(3)  # For the peaks of the other router's last second.
        first, calls = shown(), len(overviews(passed))
        while len(overviews(passed)) < calls + 3:
            assert shown() == first
            time.sleep(0.2)
        assert set(overviews(passed)[calls:]) == set(server.routers)
        page.browser.get(f"{url}/")
        page.shows("#window", "The last 10 minutes")
        assert shown() == first

        command = [BATON, "status", "--url", url]
        printed = subprocess.check_output(
            command, env=os.environ | {"BATON_ADMIN_KEY": "admin-key"}, text=True
        )
        assert printed.splitlines()[0] == page.text("#summary") and "The last 10 minutes" in printed
        for card, name in (("first_token", "time to first token"), ("token_gap", "time between tokens")):
            assert f"{name}  {', '.join(page.text(f'#{card} .legend').splitlines())}\n" in printed
        assert f"{page.text('#cache .figure').strip()}, {page.text('#cache .legend')}" in printed
        assert f"{tokens:,} output tokens" in printed and f"{requests}, of which" in printed
        assert page.text("#handoffs .figure") in printed and page.text("#cache .figure").strip() != "0%"

        with server.routers[1].stopped():
            for _ in range(25):
                assert "no answer" not in page.text("#summary") and shown() == first
                time.sleep(0.2)
            with server.routers[0].stopped():
                assert_silent(page)
                assert "status 502" in page.text("#problems")
        # Neither router is the one that counted them.
        assert_recovers(page)
        page.shows("#workers", "lost at")
        assert shown() == first


def test_each_chart_has_both_axes_and_its_figures_as_a_table(server, page):
    complete(server.router, prompt_of(100, "charts"), 20)
    page.shows("#token_gap", "median")
    for card in ("queue", "throughput", "errors", "first_token", "token_gap", "cache"):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        zero, half, top, *times = page.browser.execute_script(script, f"#{card} .chart text")
        assert zero == "0" and half != top and len(times) >= 2
        assert all(re.fullmatch(r"\d\d:\d\d", each) for each in times)
    assert page.find("#token_gap .series .line").get_attribute("d")
    page.find("#steps summary").click()
    page.shows("#steps tbody", "p99")
    page.shows("#workers", f"{HOST}\n\t\ndec12345")
    page.shows("#tiers", "of 10.2 MiB")


@pytest.mark.parametrize("fault", ["stopped", "suspended"])
def test_a_router_that_does_not_answer_is_said_so(server, page, fault):
    with getattr(server.router, fault)():
        assert_silent(page)
        since = page.text("#summary")
        time.sleep(3)
        assert page.text("#summary") == since and page.faint() == []
    assert_recovers(page)


def test_without_the_dashboard_only_the_pools_are_old(server, page):
    server.dashboard.awake.clear()
    page.shows("#pools-note", "no answer since", seconds=15)
    assert page.is_dimmed("#decode") and not page.is_dimmed("main") and page.enabled_buttons() == []
    assert "Ray's dashboard" in page.text("#problems") and "warning" in page.text("#summary")
    since, before = page.text("#pools-note"), page.text("#throughput .legend")
    complete(server.router, prompt_of(20, "dashboard"), 3)
    wait_for(lambda: page.text("#throughput .legend") != before, "new figures")
    page.browser.refresh()
    page.shows("#pools-note", since)
    assert "1 ready" in page.text("#decode") and page.enabled_buttons() == []
    server.dashboard.awake.set()
    assert_recovers(page)


def test_workers_and_routers_that_hang_are_named_in_the_first_lines(server, page):
    with server.workers.suspended(), server.routers[1].suspended():
        page.shows("#summary", "Baton cannot serve: no decode worker is ready.")
        page.shows("#problems", f"on {HOST} is unresponsive: it did not answer")
        page.shows("#problems", "it has reported nothing")
        assert "0 of 1 ready" in page.text("#decode") and page.faint() == []
    page.shows("#summary", "Baton can serve")


def test_each_bad_key_gets_its_own_message_and_the_form_stays(server, locked):
    page, dashed = locked, "admin\N{EN DASH}key"
    for key, message in [
        ("wrong", "That key is wrong"),
        ("user-key", "That is an API key"),
        (dashed, "Character 6 of that key is “\N{EN DASH}” (U+2013)"),
        ("admin\N{ZERO WIDTH SPACE}-key", "U+200B"),
        ("é", "U+00E9"),
        (" ", "Type or paste"),
    ]:
        page.give_key(key)
        page.shows("#key-problem", message)
        assert page.browser.switch_to.active_element == page.find("#key") and not page.text("main")
        page.browser.refresh()
    # As an earlier release stored it.
    page.browser.execute_script("sessionStorage.adminKey = arguments[0]", dashed)
    page.browser.refresh()
    page.give_key(" Bearer admin-key\N{NO-BREAK SPACE}")
    page.shows("#decode", "1 of 1 ready")
    page.browser.refresh()
    page.shows("#decode", "1 of 1 ready")
    assert not page.text("#login")


def test_a_press_while_offline_resizes_nothing_and_its_message_passes(server, page):
    with offline(page):
        # At once, before a poll has failed and turned the button off.
        page.browser.execute_script("arguments[0].disabled = false; arguments[0].click()", page.find(MORE))
        page.shows("#refusal", "The decode pool was not resized.")
        assert_silent(page)
    assert_recovers(page)
    assert server.dashboard.orders == []


def test_a_press_on_a_hung_router_is_not_carried_out_when_it_wakes(server, page):
    with server.router.suspended():
        page.click(MORE)
        page.shows("#refusal", "was not resized")
    assert_recovers(page)
    assert server.dashboard.orders == []


def test_a_double_press_is_one_step(server, page):
    def act():
        return ActionChains(page.browser, duration=0)

    def hold_enter():
        key = {"key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13}
        for repeat in range(15):
            page.browser.execute_cdp_cmd(
                "Input.dispatchKeyEvent", key | {"type": "keyDown", "autoRepeat": bool(repeat)}
            )
            time.sleep(0.1)
        page.browser.execute_cdp_cmd("Input.dispatchKeyEvent", key | {"type": "keyUp"})

    presses = [
        lambda: act().double_click(page.find(MORE)).perform(),
        lambda: act().send_keys(Keys.ENTER).pause(0.2).send_keys(Keys.ENTER).perform(),
        hold_enter,
    ]
    for size, press in enumerate(presses, 2):
        press()
        page.shows("#decode", f"1 of {size} ready")
        wait_for(page.is_idle)
        assert server.dashboard.orders == [("decode", each) for each in range(2, size + 1)]


def test_a_press_does_not_undo_a_change_from_elsewhere(server, page):
    with server.router.suspended():  # So that no poll tells the page first.
        server.dashboard.targets["decode"] = 5
        page.click(MORE)
    page.shows("#refusal", "was not resized. Its size has just been set to 5")
    assert server.dashboard.orders == []


def test_all_can_be_reached_by_keyboard_and_the_focus_stays(server, locked):
    page = locked

    def press(*keys):
        ActionChains(page.browser).send_keys(*keys).perform()
        return page.browser.switch_to.active_element

    page.shows("#login", "Admin key")
    press("admin-key", Keys.ENTER)
    page.shows("#decode", "1 of 1 ready")
    assert press(Keys.TAB) == page.find(FEWER)
    assert page.find(FEWER).value_of_css_property("outline-style") == "solid"
    press(Keys.SPACE)
    page.shows("#prefill", "of 0 ready")
    # That button is now off.
    assert press(Keys.NULL) == page.find("#prefill")
    assert press(Keys.TAB) == page.find("#prefill [data-step='1']")
    assert press(Keys.TAB) == page.find(MORE)
    with offline(page):
        page.shows("#summary", "no answer since")
    assert_recovers(page)
    assert page.browser.switch_to.active_element == page.find(MORE)
    assert page.find("#steps summary") in (press(Keys.TAB) for _ in range(2))
    press(Keys.ENTER)
    page.shows("#steps", "In flight")


def test_a_slow_request_is_listed_with_its_stages_and_workers(server, page):
    with ThreadPoolExecutor() as threads, server.workers.suspended():
        threads.submit(complete, server.router, prompt_of(70, "slow"), 9)
        time.sleep(2.5)
    page.shows("#requests tbody tr", "70 in, 9 out")
    row = page.text("#requests tbody tr")
    assert all(text in row for text in ("slow in", "first token after", "handoff", "prefill-", "decode-"))


def test_a_selection_outlasts_the_polls(page):
    page.browser.execute_script("getSelection().selectAllChildren(arguments[0])", page.find("#workers .id"))
    updated = page.text("#updated")
    wait_for(lambda: page.text("#updated") != updated, "a poll")
    assert page.browser.execute_script("return String(getSelection())") == page.text("#workers .id")


def test_during_an_incident_all_can_be_read_at_any_width_and_in_the_dark(server, page):
    server.dashboard.targets["decode"], server.dashboard.message = 2, NO_WEIGHTS
    too_many = body_of(server.router, [5], 1, n=5)
    for _ in range(6):
        reply = server.router.http.post("/v1/completions", json=too_many, headers={"x-request-id": HOSTILE})
        assert reply.status_code == 429
    page.shows("#problems", f"{HOSTILE} has no safetensors file")
    page.shows("#problems", "got 429 in the last minute")
    page.shows("#requests", HOSTILE)
    assert "warning" in page.text("#summary") and reply.headers["request-id"] in page.text("#requests")
    page.find("#requests button").click()
    page.shows("#requests tbody tr:nth-child(6)", "429")
    page.find("#steps summary").click()
    for width, scheme in [(320, "light"), (390, "dark"), (768, "light"), (1100, "dark"), (1440, "light")]:
        page.emulate(width, scheme)
        assert (width, page.cut_off(width), page.faint()) == (width, [], [])
        assert re.search(r"[\d,]+ free", page.text("#workers"))
    assert page.browser.find_elements("css selector", "img, [title]") == []
