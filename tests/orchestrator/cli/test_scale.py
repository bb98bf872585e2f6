"""`baton scale --wait`, over what Ray's dashboard says of a pool."""

import itertools

import pytest

from orchestrator.cli import scale
from orchestrator.cli.remote import NoServer
from orchestrator.operations.dashboard import size_of

FULL = "OSError: [Errno 28] No space left on device"


def state(*replicas, target=2, message=""):
    listed = [{"state": each, "node_id": "node"} if each else {"state": "STARTING"} for each in replicas]
    pool = size_of({"target_num_replicas": target, "replicas": listed, "message": message})
    return {"pools": {"decode": pool._asdict()}}


def failed(pid, how="with exception. Retrying"):
    return f"A replica failed to start {how}. Error:\n\x1b[36mray::Replica\x1b[39m (pid={pid})\n{FULL}"


def wait(first, *later, seconds=5):
    """Returns how many of the later states it has read."""
    states, count = itertools.chain(later, itertools.repeat(later[-1])), itertools.count()

    def look():
        next(count)
        if (found := next(states)) is None:
            raise NoServer("no server answers")
        return found

    scale.wait_until_ready(look, first, {"decode": 2}, seconds)
    return next(count)


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(scale, "POLL_SECONDS", 0)


ONE, STARTING, READY = state("RUNNING"), state("RUNNING", "STARTING"), state("RUNNING", "RUNNING")


def test_it_ends_once_the_pool_has_its_workers_and_no_others():
    assert wait(ONE, STARTING, None, READY) == 4
    assert wait(state(*["RUNNING"] * 3), state("RUNNING", "RUNNING", "STOPPING"), READY) == 3


def test_a_failure_from_before_the_command_does_not_end_it():
    earlier = state("RUNNING", "STARTING", message=failed(1))
    assert wait(earlier, earlier, READY) == 3


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [
        (ONE, state("RUNNING", message=failed(1)), f"failed to start: {FULL} (Serve tries again)"),
        (state(message=failed(1)), state(message=failed(2)), FULL),
        (*[state(message=failed(1, "3 times in a row"))] * 2, "stopped trying"),
        (ONE, state("RUNNING", target=1), "since set the decode pool to 1"),
        (ONE, state("RUNNING", None), "not ready after 0 s: decode 1 of 2 ready (1 waiting for a node)"),
    ],
)
def test_it_fails_with_the_cause(first, then, cause):
    with pytest.raises(scale.NotReady) as raised:
        wait(first, then, seconds=0)
    assert cause in str(raised.value)
