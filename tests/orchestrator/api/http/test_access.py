import logging
import re

import anthropic
import httpx
import openai
import pytest
from starlette.responses import Response
from tokenizers import Tokenizer

from orchestrator.api.app import create_app
from orchestrator.config.api import ApiSettings
from orchestrator.text.cache import TenantCache
from tests.support.scripted import MODEL, ScriptedBackend, scripted_router
from tests.support.stack import stack
from tests.support.tiny_llama import write_tiny_llama
from workers.checkpoint.tiny_model import write_tiny_model

ALICE, BOB, ADMIN = "sk-alice", "sk-bob", "sk-admin"
KEYS = {"api_keys": (ALICE, BOB), "admin_key": ADMIN}
OPEN = {(method, path) for method in ("GET", "HEAD") for path in ("/", "/health", "/metrics")}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model("v4", tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model):
    """The real app with two more routes, which know nothing of keys. No socket is opened."""

    def start(**settings):
        backend = ScriptedBackend(Tokenizer.from_file(str(model / "tokenizer.json")))
        app = create_app(backend, ApiSettings(str(model), MODEL, **settings))
        for path in ("/added", "/admin/added"):
            app.add_route(path, lambda request: Response(), ["GET", "POST"])
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:8000")
        http.backend = backend
        http.routes = {(m, re.sub(r"\{.*\}", MODEL, r.path)) for r in app.routes for m in r.methods}
        return http

    return start


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_every_route_needs_a_key_and_refuses_before_the_body(start):
    async def unread():
        raise AssertionError("the body was read")
        yield

    http = start(**KEYS)
    closed = http.routes - OPEN
    assert {("POST", "/v1/messages"), ("GET", "/status"), ("GET", "/added")} < closed
    wrong = [{}, bearer("sk-alic"), bearer(f"{ALICE},{BOB}"), {"x-api-key": ""}, {"x-api-key": b"\xff"}]
    for method, path in closed | {("GET", "/absent"), ("POST", "/health")}:
        for headers in wrong:
            reply = await http.request(method, path, headers=headers, content=unread())
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
            assert reply.headers["x-request-id"]
    for path in ("/health", "/metrics"):
        assert (await http.get(path)).status_code == 200


async def test_only_the_admin_key_opens_the_admin_routes(start):
    http = start(**KEYS)
    for method, path in http.routes - OPEN:
        user, admin = [await http.request(method, path, headers=bearer(key)) for key in (BOB, ADMIN)]
        assert admin.status_code not in (401, 403), path
        assert user.status_code == (403 if path.startswith(("/status", "/admin/")) else admin.status_code)
    assert (await http.get("/status%0A", headers=bearer(BOB))).status_code == 403


async def test_with_no_keys_no_route_needs_one(start):
    http = start()
    for method, path in http.routes:
        for headers in ({}, bearer("anything")):
            assert (await http.request(method, path, headers=headers)).status_code not in (401, 403), path


async def test_either_kind_of_key_alone_closes_the_admin_routes(start):
    reply = await start(api_keys=(ALICE,)).get("/status", headers=bearer(ALICE))
    assert (reply.status_code, "BATON_ADMIN_KEY" in reply.text) == (403, True)
    http = start(admin_key=ADMIN)
    assert [(await http.get(path)).status_code for path in ("/status", "/v1/models")] == [401, 200]


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": f"bearer   {BOB}"},
        {"X-Api-Key": BOB},
        {"x-api-key": BOB, **bearer("placeholder")},
        {"x-api-key": "placeholder", **bearer(BOB)},
        {"x-api-key": BOB, "authorization": "Basic cHJveHk6cHJveHk="},
    ],
)
async def test_a_key_as_clients_send_it(start, headers):
    http = start(**KEYS)
    assert (await http.post("/v1/completions", json={"prompt": "a"}, headers=headers)).status_code == 200
    assert http.backend.requests[0].tenant == "key-2"


def test_each_sdk_understands_its_refusal(model, caplog):
    caplog.set_level(logging.DEBUG, "orchestrator")
    with scripted_router(model, **KEYS) as router:
        with openai.OpenAI(base_url=f"{router.url}/v1", api_key="sk-wrong") as sdk:
            with pytest.raises(openai.AuthenticationError) as refused:
                sdk.chat.completions.create(model=MODEL, messages=HI)
            assert refused.value.code == "invalid_api_key"
            assert sdk.with_options(api_key=ALICE).chat.completions.create(model=MODEL, messages=HI).choices
        with anthropic.Anthropic(base_url=router.url, api_key="sk-wrong") as sdk:
            with pytest.raises(anthropic.AuthenticationError) as refused:
                sdk.models.list()
            assert refused.value.body["error"]["type"] == "authentication_error"
            assert sdk.with_options(api_key=BOB).messages.create(model=MODEL, messages=HI, max_tokens=9)
        shown = router.http.get("/metrics").text + caplog.text + str(refused.value)
    assert 'baton_denied_requests_total{reason="invalid_api_key"}' in shown
    assert "key=key-1" in shown
    assert "sk-" not in shown


@pytest.mark.parametrize("settings", [{}, KEYS, {"on_loopback": False}], ids=["plain", "keys", "exposed"])
@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "http://127.0.0.1:3000"},
        {"origin": "null"},
        {"origin": "https://127.0.0.1:8000", "sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
async def test_a_page_on_another_origin_reaches_no_admin_route(start, settings, headers):
    http = start(**settings)
    for method, path in http.routes | {("OPTIONS", "/admin/added")}:
        if path.startswith(("/status", "/admin/")):
            reply = await http.request(method, path, headers=headers | bearer(ADMIN))
            assert reply.status_code == 403
            assert method == "HEAD" or reply.json()["error"]["code"] == "cross_origin"
            assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("settings", "host", "origin", "status"),
    [
        pytest.param({}, "127.0.0.1:8000", None, 200, id="curl"),
        pytest.param({}, "localhost:9000", "http://localhost:9000", 200, id="port-forward"),
        pytest.param({}, "[::1]:8000", "http://[::1]:8000", 200, id="ipv6"),
        pytest.param({}, "page.example:8000", "http://page.example:8000", 403, id="rebinding"),
        pytest.param({}, "page.example:8000", None, 403, id="rebinding with no origin"),
        pytest.param({}, "127.0.0.1.page.example", None, 403, id="a name like an address"),
        pytest.param({}, "[", None, 403, id="no host at all"),
        pytest.param({"on_loopback": False}, "page.example", "http://page.example", 403, id="exposed"),
        pytest.param({"on_loopback": False}, "baton.default.svc", None, 200, id="curl to a service"),
        pytest.param({"on_loopback": False}, "llm.example", "https://llm.example", 200, id="ingress"),
        pytest.param(KEYS, "llm.example", "http://llm.example", 200, id="any name with the key"),
    ],
)
async def test_the_names_under_which_admin_routes_answer(start, settings, host, origin, status):
    headers = {"host": host, **bearer(ADMIN)} | ({"origin": origin} if origin else {})
    assert (await start(**settings).post("/admin/added", headers=headers)).status_code == status


PAGE_GET = {"accept-language": "*", "accept-encoding": "gzip, deflate", "user-agent": "curl/8"}
"""What a browser sends to a page's own origin over plain HTTP, once the page has disguised what it can."""


@pytest.mark.parametrize("settings", [{}, {"on_loopback": False}], ids=["loopback", "exposed"])
@pytest.mark.parametrize(
    ("host", "get", "post", "code"),
    [
        ("127.0.0.1:8000", {"sec-fetch-site": "cross-site"}, {"origin": "https://a.example"}, "cross_origin"),
        ("10.0.0.1:8000", {"origin": "http://10.0.0.1:3000"}, {"origin": "null"}, "cross_origin"),
        ("page.example:8000", PAGE_GET, {"origin": "http://page.example:8000"}, "foreign_host"),
    ],
)
async def test_with_no_key_a_page_reaches_no_route(start, settings, host, get, post, code):
    http = start(**settings)
    for method, path in http.routes:
        reply = await http.request(method, path, headers={"host": host} | (post if method == "POST" else get))
        assert reply.status_code == 403, path
        assert method == "HEAD" or reply.json()["error"].get("code", code) == code


@pytest.mark.parametrize("settings", [{}, {"on_loopback": False}], ids=["loopback", "exposed"])
@pytest.mark.parametrize(
    "headers",
    [
        {"host": "llm.example", "x-forwarded-host": "other.example", "x-forwarded-proto": "https"},
        {"host": "baton.default.svc:8000", "user-agent": "Prometheus/3.0.0"},
        {"host": "10.1.2.3:8000", "user-agent": "kube-probe/1.31"},
        {"host": "host.docker.internal:8000", **PAGE_GET},
        {"host": "llm.example", **PAGE_GET, "sec-fetch-mode": "cors", "user-agent": "node"},
        {"host": "llm.example", **PAGE_GET, "accept-encoding": "gzip,br"},
        {"host": "llm.example", "user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"},
        {"host": "llm.example", **PAGE_GET, "origin": "https://llm.example", "sec-fetch-site": "same-origin"},
        {"host": "localhost:8000", **PAGE_GET, "origin": "http://localhost:8000"},
    ],
)
async def test_with_no_key_other_clients_use_any_name(start, settings, headers):
    http = start(**settings)
    for path in ("/v1/models", "/health", "/metrics"):
        assert (await http.get(path, headers=headers)).status_code == 200
    assert (await http.post("/v1/completions", json={"prompt": "a"}, headers=headers)).status_code == 200


async def test_a_page_may_use_a_key_and_a_link_may_lead_to_the_status_page(start):
    page, http = {"origin": "https://other.example"}, start(**KEYS)
    assert (await http.post("/added", headers=page | bearer(BOB))).status_code == 200
    assert (await http.get("/metrics", headers=page)).status_code == 403
    assert (await http.get("/metrics", headers=page | bearer(BOB))).status_code == 200
    # This app has no status page, so 404 shows that the call was let in.
    assert (await http.get("/", headers={"host": "llm.example", **PAGE_GET})).status_code == 404
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    assert (await start().get("/", headers=link)).status_code == 404


async def test_no_key_finds_anothers_text_in_the_tokenizers_cache(start, monkeypatch):
    hits, get = [], TenantCache.get
    monkeypatch.setattr(TenantCache, "get", lambda *args: hits.append(get(*args)) or hits[-1])
    for path, body in [
        ("/v1/messages/count_tokens", {"messages": HI}),
        ("/v1/chat/completions", {"messages": HI}),
        ("/tokenize", {"messages": HI}),
        ("/tokenize", {"prompt": "<think>Hi"}),
        ("/v1/completions", {"prompt": "<think>Hi"}),
    ]:
        http, found = start(**KEYS), []
        for key in (ALICE, BOB, ALICE):
            hits.clear()
            assert (await http.post(path, json=body, headers=bearer(key))).status_code == 200
            found.append(any(hits))
        assert found == [False, False, True], path


async def test_the_page_works_behind_a_proxy_that_rewrites_the_host(start):
    headers = {"origin": "https://llm.example", "sec-fetch-site": "same-origin", **bearer(ADMIN)}
    assert (await start(**KEYS).post("/admin/added", headers=headers)).status_code == 200


async def test_a_salt_follows_the_key_and_the_cache_salt_and_nothing_else(start):
    async def salt(http, key, cache_salt):
        await http.post(
            "/v1/completions", json={"prompt": "a", "cache_salt": cache_salt}, headers=bearer(key)
        )
        assert key not in repr(http.backend.requests[-1])
        return http.backend.requests[-1].salt

    # Joined, ("key", "s") and ("keys", none) would be the same text.
    pairs = [(key, cache_salt) for key in ("key!", "key!s") for cache_salt in (None, "s", "t")]
    one, other = start(api_keys=("key!", "key!s")), start(api_keys=("new", "key!s", "key!"))
    salts = [await salt(one, *pair) for pair in pairs]
    assert len(set(salts)) == len(pairs)
    assert salts == [await salt(other, *pair) for pair in pairs]


async def test_each_key_and_cache_salt_has_a_prefix_cache_of_its_own(tmp_path):
    async with stack(write_tiny_llama(tmp_path), api_keys="alice,bob") as baton:

        async def cached(key, cache_salt):
            body = {"prompt": [5] * 40, "max_tokens": 1, "cache_salt": cache_salt}
            reply = await baton.http.post("/v1/completions", json=body, headers={"x-api-key": key})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        callers = [(key, cache_salt) for key in ("alice", "bob") for cache_salt in (None, "a", "b")]
        assert [await cached(*caller) for caller in callers] == [0] * 6
        assert [await cached(*caller) for caller in callers] == [32] * 6
