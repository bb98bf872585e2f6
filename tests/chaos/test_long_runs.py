"""Short versions of the runs whose figures the docs give."""

import signal

from tests.chaos.pause import gaps
from tests.chaos.pool import pool
from tests.chaos.soak import record_scripts, soak
from tests.support.completions import prompt_of


def test_a_short_soak(model):
    faults = [
        ("prefill", "trap", "source.sealed", "SIGSTOP"),
        ("decode", "trap", "sink.reading", "SIGSTOP"),
        ("prefill", "crash_engine"),
        ("prefill", "flip_at_rest", "sparse_kv", 1),
        ("decode", "flip_at_rest", "index_k", 1),
        ("client", "stop_reading"),
        ("client", "hang_up"),
    ]
    # So early in a run, the processes still load kernels.
    result = soak(model, record_scripts(model, 2), "nixl", faults, 100, agents=16, growth=0.25)
    print(result.summary())
    assert list(result.problems()) == []
    assert result.outcomes["right"] >= 100 and result.struck.total() == len(faults)
    assert result.overlapping() >= 2


def test_a_measured_pause_spans_a_resume(model):
    with pool(model, 1, 2, hasty=False) as made:
        assert len(gaps(made, signal.SIGKILL, prompt_of(100, 0), 300)) == 299
        assert made.metric("baton_request_retries_total") == 1
