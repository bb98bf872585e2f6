"""`baton status`, `scale` and `doctor`, on answers that the tests write."""

import socket

import pytest
import typer
from typer.testing import CliRunner

from orchestrator.cli import doctor, scale, status
from orchestrator.operations.overview import summarise
from orchestrator.operations.reports import Reading
from transfer.pages.pool import PageCounts
from workers.api.status import WorkerStatus
from workers.api.tier_status import TierStatus

HOSTILE, SHOWN = "\x1b]0;x\x07\x9b\nok", r"\x1b]0;x\x07\x9b\nok"
WORKER = {"role": "decode", "running": 0, "waiting": 0, "pages": {}, "healthy": True, "draining": False}
NONE_YET = {"seconds": 0, "tokens": 0}
OVERVIEW = {"model": "m", "handoffs": {}, "moved_bytes": {}, "first_token": NONE_YET, "token_gap": NONE_YET}


def run(monkeypatch, module, answer, *arguments):
    monkeypatch.setattr(module, "call", lambda *_: answer)
    app = typer.Typer()
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))
    return CliRunner().invoke(app, arguments, color=True, catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("module", "answer", "arguments", "count"),
    [
        (
            status,
            OVERVIEW | {"model": HOSTILE, "scaling_error": HOSTILE, "workers": [WORKER | {"id": HOSTILE}]},
            (),
            3,
        ),
        (scale, {"pools": {HOSTILE: {"ready": 1, "target": 1}}, "planner": HOSTILE}, ("--release",), 2),
        (doctor, {"workers": [{"id": HOSTILE, "error": HOSTILE}]}, (), 2),
    ],
    ids=["status", "scale", "doctor"],
)
def test_a_servers_text_stays_text(monkeypatch, module, answer, arguments, count):
    shown = run(monkeypatch, module, answer, *arguments)
    assert shown.count(SHOWN) == count
    assert "\x1b]" not in shown


def test_status_says_which_workers_are_slow_or_do_not_answer_and_why(monkeypatch):
    slow = WORKER | {"id": "d1", "state": "slow", "reason": "it takes long"}
    stopped = {"id": "d2", "role": "decode", "state": "unresponsive", "reason": HOSTILE}
    lines = run(monkeypatch, status, OVERVIEW | {"workers": [slow], "unready": [stopped]}).splitlines()
    assert [line.split()[:2] for line in lines[-5:-3]] == [["d1", "slow"], ["d2", "unresponsive"]]
    assert lines[-2:] == ["d1 is slow: it takes long", f"d2 is unresponsive: {SHOWN}"]


def test_status_shows_each_tiers_size_and_hit_rate(monkeypatch):
    tiers = [TierStatus("host", 3 << 19, 2**31), TierStatus("disk", 2**30, 2**32, 400, 300, faults=2)]
    worker = WorkerStatus("d1", "decode", 1, "", 9, 0, 0, PageCounts(), True, False, tiers=tiers)
    answer = summarise([worker], Reading(), {}, (), True).as_json({}) | {"model": "m"}
    assert [" ".join(line.split()) for line in run(monkeypatch, status, answer).splitlines()[-2:]] == [
        "d1 host 1.5 MiB 2.0 GiB - 0",
        "d1 disk 1.0 GiB 4.0 GiB 75% 2",
    ]


def test_status_gives_up_on_a_router_that_hangs(monkeypatch, capsys):
    monkeypatch.setattr(status, "ANSWER_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as hung, pytest.raises(typer.Exit):
        status.status(f"127.0.0.1:{hung.getsockname()[1]}")
    assert "(timed out)" in capsys.readouterr().err
