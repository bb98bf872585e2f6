"""Short versions of the runs whose figures the docs give."""

import signal

from tests.chaos.pause import gaps
from tests.chaos.pool import pool
from tests.chaos.soak import soak
from tests.support.completions import prompt_of


def test_a_short_soak(model, scripts):
    # So early in a run, the processes still load kernels.
    outcomes, struck, amiss = soak(model, scripts, "nixl", requests=200, count=4, seed=0, growth=0.25)
    assert amiss == []
    assert outcomes["right"] >= 200 and struck.total() == 4


def test_a_measured_pause_spans_a_resume(model):
    with pool(model, 1, 2, hasty=False) as made:
        assert len(gaps(made, signal.SIGKILL, prompt_of(100, 0), 300)) == 299
        assert made.metric("baton_request_retries_total") == 1
