import asyncio
import json
import logging
from types import SimpleNamespace

import httpx
import pytest
from tokenizers import Tokenizer

from orchestrator.api.app import create_app
from orchestrator.api.keys import quotas
from orchestrator.api.keys.quotas import Quotas
from orchestrator.config.settings import Config
from orchestrator.routing.backend import Overloaded
from tests.support.api import BODIES, metric
from tests.support.scripted import MODEL, Fail, Pause, ScriptedBackend
from tests.support.waiting import until
from workers.api.request import Finish
from workers.checkpoint.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model("v4", tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    """The real app, on a stopped clock. Keywords are names with their limits; a key is `sk-NAME`."""
    monkeypatch.setattr(quotas, "PAUSE_SECONDS", 0)
    path = tmp_path / "keys.yaml"

    def write(**keys):
        entries = [{"name": name, "key": f"sk-{name}", **limits} for name, limits in keys.items()]
        path.write_text(json.dumps({"keys": entries}))

    def start(api_keys=None, **keys):
        write(**keys)
        backend = ScriptedBackend(Tokenizer.from_file(str(model / "tokenizer.json")))
        config = Config(model=str(model), served_model_name=MODEL, keys_file=str(path), api_keys=api_keys)
        app = create_app(backend, config.api())
        service = app.state.service
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        router = SimpleNamespace(backend=backend, http=http, now=0, path=path, write=write)
        service.quotas = Quotas(lambda: router.now)

        def ask(name, prompt=10, **fields):
            body = {"prompt": [5] * prompt, "max_tokens": 2, **fields}
            return asyncio.create_task(http.post("/v1/completions", json=body, headers=bearer(name)))

        async def statuses(*names):
            return [(await ask(name)).status_code for name in names]

        def look(times=2):
            for _ in range(times):
                service.keyring.refresh()

        router.ask, router.statuses, router.look = ask, statuses, look
        return router

    return start


def bearer(name):
    return {"authorization": f"Bearer sk-{name}"}


async def hold(router, name, script=(), **fields):
    """A request that has begun, and does not end."""
    begun = len(router.backend.streams)
    router.backend.say([*script, Pause()])
    asking = router.ask(name, **fields)
    await until(lambda: len(router.backend.streams) > begun)
    return asking


async def hang_up(asking):
    asking.cancel()
    await asyncio.wait([asking])


async def test_a_key_at_its_requests_at_once_is_refused_before_its_body_and_no_other_is(start):
    async def unread():
        raise AssertionError("the body was read")
        yield

    router = start(small={"max_requests": 2}, other={"max_requests": 1})
    held = [await hold(router, "small") for _ in range(2)]
    before = metric("baton_key_limited_total", key="small", limit="max_requests")
    for path in BODIES:
        reply = await router.http.post(path, headers=bearer("small"), content=unread())
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert reply.json()["error"]["type"] == "rate_limit_error"
        assert "'small' is at its limit of requests at once, 2." in reply.text
    assert metric("baton_key_limited_total", key="small", limit="max_requests") == before + len(BODIES)
    assert metric("baton_key_requests_in_flight", key="small") == 2
    assert await router.statuses("other", "other") == [200, 200]
    await hang_up(held[0])
    assert await router.statuses("small", "small") == [200, 200]
    await hang_up(held[1])


async def test_every_way_to_end_gives_the_place_back(start):
    router = start(one={"max_requests": 1})
    assert (await router.ask("one", max_tokens="many")).status_code == 400
    router.backend.say([5, Fail(Finish.ERROR, "out of order")])
    assert "out of order" in (await router.ask("one", stream=True)).text
    router.backend.refusal = Overloaded()
    assert "The queue is full" in (await router.ask("one")).text
    router.backend.refusal = None
    assert await router.statuses("one") == [200]


async def test_retry_after_is_when_the_tokens_are_back(start):
    router = start(slow={"tokens_per_minute": 60}, other={"tokens_per_minute": 60})
    assert (await router.ask("slow", prompt=98)).json()["usage"]["total_tokens"] == 100
    refused = await router.ask("slow")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "41")
    counted = await router.http.post("/tokenize", json={"prompt": "Hi"}, headers=bearer("slow"))
    assert counted.status_code == 200
    router.now = 40
    assert await router.statuses("slow", "other") == [429, 200]
    router.now = 41
    assert await router.statuses("slow", "slow") == [200, 429]
    router.now = 10_000
    assert await router.statuses(*["slow"] * 6) == [200] * 5 + [429], "no more than a minute's is saved up"


@pytest.mark.parametrize(("idle", "status", "retry_after"), [(0, 429, "2"), (60, 200, None)])
async def test_a_lower_limit_makes_no_debt_of_what_the_old_one_allowed(start, idle, status, retry_after):
    router = start(cut={"tokens_per_minute": 1000})
    await router.ask("cut", prompt=898)
    router.now = idle
    router.write(cut={"tokens_per_minute": 30})
    router.look()
    reply = await router.ask("cut")
    assert (reply.status_code, reply.headers.get("retry-after")) == (status, retry_after)


async def test_a_burst_cannot_pass_the_tokens_together(start):
    router = start(burst={"tokens_per_minute": 100})
    replies = await asyncio.gather(*(router.ask("burst", prompt=60) for _ in range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 2 + [429] * 6


async def test_a_long_answer_counts_as_it_grows(start):
    router = start(long={"tokens_per_minute": 100})
    before = metric("baton_output_tokens_total")
    held = await hold(router, "long", [5] * 130, max_tokens=500)
    await until(lambda: metric("baton_output_tokens_total") == before + 130)
    assert await router.statuses("long") == [429]
    await hang_up(held)


async def test_usage_is_counted_by_name_and_a_failure_before_the_first_token_is_free(start):
    router = start(counted={"tokens_per_minute": 50})
    router.backend.say([Fail(Finish.ERROR, "out of order")])
    assert (await router.ask("counted", prompt=500)).status_code == 500
    router.backend.cached_tokens = 4
    await router.ask("counted", n=2)
    await hang_up(await hold(router, "counted", prompt=20))
    kinds = ("input", "cached", "output")
    assert [metric("baton_key_tokens_total", key="counted", kind=kind) for kind in kinds] == [30, 4, 4]
    assert [metric("baton_key_requests_total", key="counted", status=s) for s in ("200", "499", "500")] == [
        1
    ] * 3
    assert "sk-" not in (await router.http.get("/metrics")).text


async def test_only_a_hasty_retry_waits_for_its_refusal(start, monkeypatch):
    router = start(hasty={"tokens_per_minute": 1})
    monkeypatch.setattr(quotas, "PAUSE_SECONDS", 3600)
    assert await router.statuses("hasty", "hasty") == [200, 429]
    again = router.ask("hasty")
    assert not (await asyncio.wait([again], timeout=0.05))[0]
    router.now = 1
    assert await router.statuses("hasty") == [429]
    await hang_up(again)


@pytest.mark.parametrize(
    ("own", "asked", "priority", "rank"),
    [
        (None, -9, -9, 0),
        (None, None, 0, 0),
        (-2, None, -2, -2),
        (-2, -9, -2, -2),
        (-2, 0, 0, 0),
        (5, 0, 5, 5),
    ],
)
async def test_a_request_is_no_more_urgent_than_its_key(start, own, asked, priority, rank):
    router = start(a={"priority": own})
    await router.ask("a", priority=asked)
    assert [(each.priority, each.rank, each.tenant) for each in router.backend.requests] == [
        (priority, rank, "a")
    ]


async def test_an_edit_adds_changes_and_removes_keys_and_cuts_no_request(start, caplog):
    caplog.set_level(logging.INFO, "orchestrator.api.keys.keyring")
    router = start(gone={}, kept={})
    held = [await hold(router, name) for name in ("gone", "kept")]
    router.write(kept={"max_requests": 1}, new={})
    router.look()
    assert await router.statuses("gone", "kept", "new") == [401, 429, 200]
    assert "added ['new']; changed ['kept']; removed ['gone']" in caplog.text
    assert not any(each.done() for each in held)
    router.write()
    router.look()
    assert await router.statuses("new", "anyone") == [401, 401]
    assert (await router.http.get("/status")).status_code == 401
    await asyncio.gather(*map(hang_up, held))


async def test_a_bad_edit_keeps_the_keys_and_is_logged_once(start, caplog):
    router = start(a={})
    for edit in (lambda: router.path.write_text("keys:\n- name: b\n"), router.path.unlink, router.path.touch):
        caplog.clear()
        edit()
        router.look(5)
        assert await router.statuses("a", "b") == [200, 401]
        assert (caplog.text.count("Keeping the last keys"), metric("baton_keys_file_broken")) == (1, 1)
    router.write(b={})
    router.look()
    assert (await router.statuses("a", "b"), metric("baton_keys_file_broken")) == ([401, 200], 0)


async def test_a_file_that_is_half_written_is_not_taken(start):
    router = start(a={}, b={})
    router.path.write_text("keys:\n- name: a\n  key: sk-")
    router.look(1)
    assert await router.statuses("", "b") == [401, 200]


async def test_a_secret_is_followed_as_the_kubelet_swaps_it(start):
    router = start(old={})
    folder = router.path.parent
    for name in ("first", "second"):
        (folder / name).mkdir()
        (folder / name / "keys.yaml").write_text(f"keys: [{{name: team, key: sk-{name}}}]")
        (folder / "..next").symlink_to(name)
        (folder / "..next").replace(folder / "..data")
        if not router.path.is_symlink():
            router.path.unlink()
            router.path.symlink_to("..data/keys.yaml")
        router.look()
        assert await router.statuses("first", "second") == [
            200 if name == n else 401 for n in ("first", "second")
        ]


async def test_api_keys_stay_valid_beside_the_file(start):
    router = start(api_keys="sk-both,sk-listed", both={})
    assert await router.statuses("both", "listed") == [200, 200]
    assert [request.tenant for request in router.backend.requests] == ["both", "key-2"]
