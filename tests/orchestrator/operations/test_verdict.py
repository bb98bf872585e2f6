import pytest

from orchestrator.operations.dashboard import Size
from orchestrator.operations.verdict import verdict

PREFILL = {"id": "p", "role": "prefill", "host": "h", "state": "ready", "needs_handoff": False}
DECODE = PREFILL | {"id": "d", "role": "decode"}
LOST = {"id": "x", "role": "decode", "host": "h", "reason": "it is hot", "at": 700}


def judge(decode=None, lately=(), router_ready=True, **changes):
    seen = {
        **{"now": 1000, "workers": [PREFILL, DECODE], "unready": [], "routers": [], "lost": [], "queued": {}},
        "pools": {"decode": (decode or Size(1, 1))._asdict()},
        "history": {
            "last_minute": {"requests": 9, "failed": 0, "refused": 0, "peak_queued": 0, **dict(lately)}
        },
    }
    found = verdict(seen | changes, router_ready)
    return found["state"], "\n".join([found["summary"], *(each["text"] for each in found["problems"])])


def test_a_sound_server_gets_one_line_also_without_rays_dashboard():
    assert judge() == judge(pools={}, scaling_error="It is off.") == ("serving", "Baton can serve.")


@pytest.mark.parametrize(
    ("changes", "state", "text"),
    [
        ({"workers": [PREFILL]}, "down", "cannot serve: no decode worker is ready"),
        ({"workers": [DECODE | {"state": "leaving"}]}, "down", "no decode worker"),
        ({"workers": [DECODE | {"needs_handoff": True}]}, "down", "no prefill worker is ready"),
        ({"workers": [PREFILL, DECODE | {"needs_handoff": True}], "router_ready": False}, "down", "matches"),
        ({"router_ready": False}, "down", "still waiting"),
        ({"decode": Size(2, 1, starting=1)}, "serving", "1 of 2 ready (1 starting)"),
        ({"decode": Size(2, 1, starting=1, unplaced=1)}, "degraded", "which resources are lacking"),
        (
            {"decode": Size(2, 1, starting=1, failure="no weights")},
            "degraded",
            "failed to start: no weights.",
        ),
        ({"decode": Size(2, 1, starting=1), "lost": [LOST]}, "degraded", "lost 5 minutes ago: it is hot"),
        ({"lost": [LOST]}, "serving", "lost earlier: 1"),
        ({"lost": [LOST | {"at": 990}] * 8}, "degraded", "3 more problems"),
        (
            {"workers": [DECODE | {"state": "slow", "reason": "it lags"}]},
            "degraded",
            "d on h is slow: it lags",
        ),
        ({"lately": {"failed": 2}}, "degraded", "2 of 9 requests failed in the last minute"),
        ({"lately": {"refused": 2, "peak_queued": 1}}, "degraded", "2 of 9 requests got 429"),
        ({"lately": {"refused": 2}}, "serving", "2 of 9 requests got 429"),
        ({"queued": {"decode": 1}}, "serving", "1 request for the decode pool"),
        (
            {"scaling_error": "It hangs.", "scaling_error_since": 1},
            "degraded",
            "cannot be changed. It hangs.",
        ),
    ],
)
def test_the_state_and_its_cause(changes, state, text):
    found, said = judge(**changes)
    assert found == state and text in said
