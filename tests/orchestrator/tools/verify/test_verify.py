import json
import random
import re
import socket
from dataclasses import replace

import pytest

from orchestrator.cli.verify import verify
from orchestrator.tools.client.answer import Answer
from orchestrator.tools.client.streaming import Client
from tests.support.foreign import Say, foreign, invoke, solve

SMALL = "--probes=3", "--concurrency=12", "--rounds=2", "--context=64"


def check(*arguments, path="", key=None, **traits):
    with foreign(**traits) as server:
        result = invoke(verify, server.url + path, *SMALL, *arguments, key=key)
    result.server = server
    result.kinds = result.report and {fault["kind"] for fault in result.report["faults"]}
    return result


def forget(say):
    return say if say.call else Say("No idea.")


def babble(body):
    """A random model: always wrong, and always the same for one prompt."""
    return Say(str(random.Random(json.dumps(body["messages"])).getrandbits(30)))


def test_a_sound_server_passes_with_every_answer_right():
    result = check(cache="salted")
    assert (result.exit_code, result.report["passed"]) == (0, True)
    assert result.report["quiet_failures"] == result.report["notes"] == []
    assert result.report["answers"]["same"] == 8 * result.report["quiet_answers"] == 64
    assert 1 < result.server.most_running <= 12
    assert "PASS" in result.stderr and "Under load: 64 requests" in result.stderr


LARGE = "--concurrency=9", "--rounds=1", "--context=1024"


def test_a_large_check_gives_a_first_verdict_from_a_small_one():
    result = check(*LARGE, cache="salted")
    before, after = result.stderr.split("First verdict")
    assert "Under load: 21 requests" in before and "PASS, on 21 short answers, 8 at once" in after
    assert (result.exit_code, result.report["concurrency"], result.report["answers"]["same"]) == (0, 9, 24)
    assert "First verdict" not in check(cache="salted").stderr


def test_a_fault_at_the_first_look_ends_the_check():
    result = check(*LARGE, damage=forget, cache="salted")
    assert (result.exit_code, result.report["concurrency"]) == (1, 8)
    assert "PASS" not in result.stderr and "first look" in result.report["notes"][-1]


def test_an_answer_that_only_the_first_looks_limit_cuts_is_no_fault(monkeypatch):
    ask, seen = Client.ask, []

    async def cut_repeats(client, route, body, **options):
        answer = await ask(client, route, body, **options)
        if body["max_tokens"] == 48 and body["messages"] in seen:
            answer = replace(answer, content="Let me think", finish="length")
        seen.append(body["messages"])
        return answer

    monkeypatch.setattr(Client, "ask", cut_repeats)
    assert check(*LARGE, cache="salted", refused=("logprobs",)).exit_code == 0
    assert check(*LARGE, "--max-tokens=48", cache="salted", refused=("logprobs",)).kinds == {"lost context"}


@pytest.mark.parametrize("refused", [(), ("logprobs",)], ids=["logprobs", "bare"])
@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("leaked markup", lambda say: replace(say, text=say.text + "<｜DSML｜invoke")),
        ("leaked markup", lambda say: replace(say, text=say.text + "</think>")),
        ("lost context", forget),
        ("bad tool call", lambda say: replace(say, call=say.call and (say.call[0], say.call[1][:-2]))),
        ("bad tool call", lambda say: replace(say, call=say.call and (say.call[0], '{"path": "x"}'))),
        ("error", lambda say: replace(say, cut=True)),
    ],
)
def test_damage_under_load_is_named(kind, damage, refused):
    result = check("--rounds=1", damage=damage, cache="salted", refused=refused)
    assert result.exit_code == 1 and result.kinds - {"diverged"} == {kind}
    assert result.report["quiet_failures"] == [] and "FAIL" in result.stderr


@pytest.mark.parametrize("cache", [None, "salted", "shared"])
def test_a_random_model_passes_with_its_failures_apart(cache):
    result = check("--concurrency=2", answer=babble, cache=cache)
    assert result.exit_code == 0
    assert len(result.report["quiet_failures"]) == result.report["quiet_answers"]


def test_a_model_that_is_right_for_some_prompts_passes():
    def erratic(body):
        return solve(body) if random.Random(json.dumps(body["messages"])).random() < 0.7 else Say("Pass.")

    # Fewer conversations than a verdict from counts needs, so that this cannot fail by chance.
    assert check("--concurrency=4", answer=erratic, cache="shared").exit_code == 0


def test_mistakes_that_do_not_grow_with_load_are_the_models():
    names = []

    def lucky_at_first(body):
        if "session" in (first := body["messages"][0]["content"]) and first not in names:
            names.append(first)
        return solve(body) if first in names[:3] else Say("Pass.")

    result = check(answer=lucky_at_first, cache="shared")
    assert result.exit_code == 0
    assert "Of 24 conversations, 24 went wrong under load and 24 alone." in result.report["notes"]


@pytest.mark.parametrize("usage", [True, False])
def test_a_cache_without_salts_neither_hides_damage_nor_passes_it_off_as_the_models(usage):
    result = check(damage=forget, cache="shared", usage=usage)
    assert (result.exit_code, result.kinds) == (1, {"lost context"})
    assert result.report["quiet_failures"] == []


def test_eviction_shows_damage_that_the_cache_keeps_even_on_a_random_model():
    traits = {"answer": babble, "damage": lambda say: Say("?"), "cache": "shared", "cache_size": 40}
    unseen = check(**traits)
    assert unseen.exit_code == 0 and "--evict-tokens" in unseen.report["notes"][-1]
    assert check("--evict-tokens=3000", **traits).kinds == {"diverged"}


def test_a_damaged_check_does_not_poison_the_next():
    with foreign(damage=forget, cache="shared") as server:
        assert invoke(verify, server.url, *SMALL).exit_code == 1
        assert invoke(verify, server.url, *SMALL).report["quiet_failures"] == []


def test_a_near_tie_is_rounding():
    result = check(
        answer=lambda body: Say("ab", top={0: {"a": -0.69, "c": -0.70}}),
        damage=lambda say: Say("cd", top={0: {"c": -0.68, "a": -0.71}}),
    )
    assert result.exit_code == 0 and result.report["answers"]["rounding"]
    assert result.report["largest_rounding"] == pytest.approx(0.02)


@pytest.mark.parametrize(
    "traits",
    [
        {"refused": ("tools",)},
        {"refused": ("logprobs", "cache_salt", "stream_options", "temperature", "reasoning_content")},
        {"refused": ("max_tokens",)},
        {"reasoning": "reasoning"},
        {"reasoning": "reasoning_content"},
        {"answer": lambda body: replace(solve(body), text=f"<think>Hm.</think>{solve(body).text}")},
        {"path": "/"},
        {"path": "/v1/"},
        {"path": "/v1/chat/completions"},
        {"root": ""},
        {"root": "/openai/v1", "path": "/openai"},
    ],
    ids=lambda traits: "-".join(traits),
)
def test_other_servers_pass(traits):
    result = check("--concurrency=2", "--rounds=1", **traits)
    assert (result.exit_code, result.report["quiet_failures"]) == (0, [])
    assert ("no tool call was checked" in result.stderr) == (traits.get("refused") == ("tools",))
    assert ("refuses temperature 0" in result.stderr) == ("temperature" in traits.get("refused", ()))


def test_429s_are_waited_out():
    result = check("--concurrency=4", capacity=1, cache="salted")
    assert result.exit_code == 0 and result.server.turned_away
    assert result.report["answers"]["unanswered"] == 0


def test_the_key_comes_by_flag_or_variable():
    with foreign(key="secret-key", models=("a", "b")) as server:
        flags = server.url, *SMALL, "--concurrency=2", "--probes=1", "--model=b"
        assert invoke(verify, *flags, "--api-key=secret-key").exit_code == 0
        assert invoke(verify, *flags, key="secret-key\r\n").exit_code == 0
        refused = invoke(verify, *flags, key="another-key")
    assert {body["model"] for body in server.bodies} == {"b"}
    assert refused.exit_code == 2 and "--api-key" in refused.stderr and "another-key" not in refused.stderr


@pytest.mark.parametrize(
    ("traits", "flags", "said"),
    [
        ({"models": ("a", "b")}, (), "several models (a, b)"),
        ({"root": "/elsewhere"}, (), "Check the URL"),
        ({"refused": ("messages",)}, (), "HTTP 400: No messages"),
        ({"capacity": 0}, ("--timeout=3",), "too busy"),
        ({}, ("--json=/no/such/folder/report.json",), "no folder"),
        ({}, ("--api-key=a\nb",), "API key"),
    ],
)
def test_a_server_that_cannot_be_checked_gets_one_line(traits, flags, said):
    result = check(*flags, **traits)
    assert result.exit_code == 2 and said in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_server_that_is_down_or_a_bad_url_gets_one_line():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unheard.getsockname()[1]}"
        for url, said in ((place, "cannot reach"), (f"ftp://{place}", "URL must"), ("http://[", "URL must")):
            result = invoke(verify, url)
            assert result.exit_code == 2 and said in result.stderr and len(result.stderr.splitlines()) == 1


def test_server_text_stays_text(tmp_path):
    text, saved = "\x1b[2J[red]\ud800\nPASS", tmp_path / "report.json"
    result = check(f"--json={saved}", damage=lambda say: Say(text), models=("\x1b]0;x\x07",))
    assert result.exit_code == 1 and "\x1b" not in result.stdout
    assert r"\x1b[2J[red]\ud800\nPASS" in result.stdout
    assert json.loads(saved.read_text())["faults"][0]["loaded"] == text


def test_a_server_that_stops_serving_late_in_the_check_does_not_pass():
    def until_revoked(body):
        salts = {each.get("cache_salt") for each in server.bodies}
        # The greeting, the quiet run and the first loaded run are over.
        server.key = "revoked" if len(salts) > 2 + 3 + 24 else None
        return solve(body)

    with foreign(answer=until_revoked) as server:
        result = invoke(verify, server.url, *SMALL)
    assert result.exit_code == 2 and "Those, alone" in result.stderr and "HTTP 401" in result.stderr


def test_requests_that_fail_as_background_load_are_reported():
    def cut_filler(body):
        is_filler = re.match(r"[0-9a-f]{12} (?!is this)", body["messages"][0]["content"])
        return replace(solve(body), cut=bool(is_filler))

    result = check("--evict-tokens=128", answer=cut_filler)
    assert "2 requests under load failed" in result.stderr
    assert "cache may not have been emptied" in result.stderr
    assert sum(result.report["failed_requests"].values()) == 2


def test_new_prompts_that_are_refused_under_load_are_reported(monkeypatch):
    ask, salts = Client.ask, {}

    async def refuse_some(client, route, body, **options):
        # After the greeting, the quiet run and the first loaded run; and none that is then asked alone.
        if salts.setdefault(body.get("cache_salt"), len(salts)) - (2 + 3 + 24) in range(12, 24):
            return Answer(error="still refused as too busy", busy=True, status=429)
        return await ask(client, route, body, **options)

    monkeypatch.setattr(Client, "ask", refuse_some)
    result = check()
    assert "32 requests under load failed" in result.stderr
    assert result.report["failed_requests"] == {"still refused as too busy": 32}
