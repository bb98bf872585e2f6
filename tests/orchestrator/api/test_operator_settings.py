"""What the operator can change in the API: its names, its thinking, and the pages that may call it."""

import httpx
import pytest
from tokenizers import Tokenizer

from orchestrator.api.app import create_app
from orchestrator.config.errors import ConfigError
from orchestrator.config.sources import load_config
from tests.support.api import BODIES, HI
from tests.support.scripted import ScriptedBackend
from workers.checkpoint.tiny_model import write_tiny_model

COMPLETIONS, CHAT, MESSAGES, RESPONSES = BODIES
PAGE = "https://chat.example"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model("v4", tmp_path_factory.mktemp("hub") / "models--org--tiny" / "snapshots" / "0a1b")


@pytest.fixture
def start(model):
    def start(**flags):
        backend = ScriptedBackend(Tokenizer.from_file(str(model / "tokenizer.json")))
        config = load_config({"model": str(model), "served_model_name": "m", **flags}, {})
        transport = httpx.ASGITransport(create_app(backend, config.api()))
        http = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000")
        http.backend = backend
        return http

    return start


async def test_an_alias_works_on_every_route_that_checks_the_name(start):
    http = start(model_alias=["claude-*, gpt-5", "opus[1m]"])
    bodies = BODIES | dict.fromkeys(["/tokenize", f"{MESSAGES}/count_tokens"], BODIES[CHAT])
    served = ["m", "claude-haiku-4-5", "claude-opus-4[1m]", "gpt-5", "opus[1m]"]
    for name in [*served, "gpt-5.1", "my-claude-3", "opus1"]:
        replies = [await http.post(path, json=body | {"model": name}) for path, body in bodies.items()]
        replies.append(await http.get(f"/v1/models/{name}"))
        assert {reply.status_code for reply in replies} == {200 if name in served else 404}, name
    assert "--model-alias" in replies[0].text
    assert (await http.post(MESSAGES, json=BODIES[MESSAGES] | {"model": "gpt-5"})).json()["model"] == "gpt-5"


async def test_the_models_root_is_its_hub_name_or_its_folder(start, model, tmp_path):
    (tmp_path / "mine").symlink_to(model)
    for folder, root in [(model, "org/tiny"), (tmp_path / "mine", str(tmp_path / "mine"))]:
        [card] = (await start(model=str(folder)).get("/v1/models")).json()["data"]
        assert (card["id"], card["root"]) == ("m", root)


@pytest.mark.parametrize(
    ("path", "effort", "on"),
    [
        (CHAT, lambda name: {"reasoning_effort": name}, {"thinking": {"type": "enabled"}}),
        (MESSAGES, lambda name: {"output_config": {"effort": name}}, {"thinking": {"type": "adaptive"}}),
        (
            RESPONSES,
            lambda name: {"reasoning": {"effort": name}},
            {"chat_template_kwargs": {"thinking": True}},
        ),
    ],
)
async def test_the_operators_thinking_settles_only_what_a_request_leaves_open(start, path, effort, on):
    async def prompt(http, fields):
        (await http.post(path, json=BODIES[path] | {"model": "m"} | fields)).raise_for_status()
        return http.backend.prompts[-1]

    plain, set_up = start(profile="v41"), start(profile="v41", default_thinking=False, default_effort="low")
    named = {name: await prompt(plain, effort(name)) for name in ("none", "low", "high", "max")}
    assert len(set(named.values())) == 4
    assert [await prompt(plain, fields) for fields in ({}, effort("xhigh"), effort("ultra"))] == [
        named[name] for name in ("high", "high", "max")
    ]
    assert [await prompt(set_up, fields) for fields in ({}, on, effort("max"))] == [
        named[name] for name in ("none", "low", "max")
    ]
    assert (await set_up.post("/tokenize", json={"messages": HI})).json()["prompt"] == named["none"]


async def test_minus_one_means_no_limit_but_the_context(start):
    http = start()
    limits = [(path, "max_output_tokens" if path == RESPONSES else "max_tokens") for path in BODIES]
    for path, name in [*limits, (CHAT, "max_completion_tokens")]:
        replies = [await http.post(path, json=BODIES[path] | {"model": "m", name: n}) for n in (-1, 0, -2)]
        assert [reply.status_code for reply in replies] == [200, 400, 400]
        request = http.backend.requests[-1]
        assert request.max_tokens == http.backend.length - len(request.prompt)


def preflight(http, path, origin):
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-api-key",
    }
    return http.options(path, headers={"origin": origin, **asks})


def call(http, origin, path=CHAT, **headers):
    page = {"origin": origin, "sec-fetch-site": "cross-site"}
    return http.post(path, json={"messages": HI, "stream": True}, headers=page | headers)


def seen_by_page(reply):
    return reply.status_code, reply.headers.get("access-control-allow-origin")


async def test_a_listed_origin_may_call_the_api_and_no_other_may(start):
    http = start(cors_origins="HTTPS://Chat.example:443/, http://app.example:3000")
    allowed = await preflight(http, CHAT, PAGE)
    assert seen_by_page(allowed) == (200, PAGE)
    assert allowed.headers["access-control-allow-headers"] == "authorization,x-api-key"
    reply = await call(http, PAGE)
    assert seen_by_page(reply) == (200, PAGE)
    assert "x-request-id" in reply.headers["access-control-expose-headers"]
    assert (await call(http, "http://app.example:3000", host="llm.example")).status_code == 200
    for other in ("http://chat.example", f"{PAGE}.other.example", "http://app.example", "null", "*"):
        assert seen_by_page(await preflight(http, CHAT, other)) == (403, None)
        assert seen_by_page(await call(http, other)) == (403, None)
    rebound = {"host": "page.example", "origin": "http://page.example"}
    assert (await http.post(CHAT, headers=rebound)).json()["error"]["code"] == "foreign_host"


@pytest.mark.parametrize("origins", [PAGE, "*"])
async def test_a_page_still_needs_its_key_and_never_gets_the_admin_routes(start, origins):
    http = start(cors_origins=origins, api_keys="sk-user", admin_key="sk-admin")
    assert seen_by_page(await preflight(http, CHAT, PAGE)) == (200, origins)
    assert seen_by_page(await call(http, PAGE)) == (401, origins)
    assert seen_by_page(await call(http, PAGE, authorization="Bearer sk-user")) == (200, origins)
    for path in ("/status", "/admin/scale"):
        assert seen_by_page(await preflight(http, path, PAGE)) == (403, None)
        assert seen_by_page(await call(http, PAGE, path, authorization="Bearer sk-admin")) == (403, None)
    metrics = await http.get("/metrics", headers={"origin": PAGE})
    assert metrics.status_code == (403 if origins == "*" else 200)


@pytest.mark.parametrize(
    ("origins", "cause"),
    [
        ("chat.example", "not an origin"),
        ("https://chat.example/app", "no path"),
        ("https://*.example", "wildcard"),
        ("null", "not an origin"),
        ([3000], "must be text"),
        ("*", "BATON_API_KEYS"),
    ],
)
def test_origins_that_would_not_do_what_was_meant_stop_the_start(origins, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config({"cors_origins": origins}, {}).api()
