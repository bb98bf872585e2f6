from types import SimpleNamespace

import pytest

from orchestrator.routing.states import State
from orchestrator.routing.timeline import Timeline
from workers.api import admission
from workers.api.admission import Admission


@pytest.fixture
def play(monkeypatch):
    """A function of steps: seconds that pass, states, workers' reports, and a retry's arguments."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(admission, "time", clock)

    def play(*steps):
        timeline = Timeline()
        timeline.note_attempt("d", {"here": "p"})
        for step in (*steps, State.CLOSED):
            if isinstance(step, int):
                clock.now += step
            elif isinstance(step, State):
                timeline.advance(step)
            elif isinstance(step, Admission):
                timeline.note_admission(step)
            else:
                timeline.note_retry(*step)
        return {stage: seconds for stage, seconds in timeline.seconds.items() if seconds}

    return play


BEGUN = (
    State.QUEUED,
    1,
    State.STARTING,
    5,
    Admission({"prefill": 3, "handoff": 1}, "here"),
    State.RUNNING,
    2,
)
RESUMED = (State.QUEUED, 4, State.STARTING, 3, Admission({"prefill": 3}), State.RUNNING, 1)
SPENT = {"queue": 2, "prefill": 3, "handoff": 1, "decode": 3}


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        ((*BEGUN, 1), SPENT),
        ((*BEGUN, ("killed",), *RESUMED), SPENT | {"retry": 7}),
        ((*BEGUN, 9, ("hung", 9), *RESUMED), SPENT | {"retry": 16}),
        ((*BEGUN, State.MOVING, *RESUMED), SPENT | {"move": 7}),
        ((*BEGUN, State.PAUSED, 20, *RESUMED), SPENT | {"unread": 27}),
        ((State.QUEUED, State.STARTING, 2, ("killed",), *RESUMED), {"retry": 9, "decode": 1}),
        ((State.QUEUED, 1, State.STARTING, 30), {"queue": 1, "worker": 30}),
    ],
)
def test_each_second_counts_for_one_stage(play, steps, seconds):
    assert play(*steps) == seconds
