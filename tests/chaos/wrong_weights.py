"""What must follow when a worker's weights change in memory."""

import pytest

from tests.support.completions import complete, prompt_of
from tests.support.waiting import wait_for


def assert_taken_out_and_replaced(made, victim, change_weights):
    """`made` is any `Endpoint`, and `victim` a worker's id."""

    def reason():
        rows = made.http.get("/status").json()["unready"]
        return next((row["reason"] for row in rows if row["id"] == victim), None)

    def replaced():
        ids = [row["id"] for row in made.workers()]
        return len(ids) == len(before) and victim not in ids and ids

    before, wrong = {row["id"] for row in made.workers()}, made.metric("baton_wrong_workers_total")
    prompt = prompt_of(100, victim)
    right = complete(made, prompt, 8, cache_salt="before")
    change_weights()
    # Leaves wrong pages in the caches, unless the probes are quicker.
    made.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    assert "computes wrongly" in wait_for(reason, "the worker to leave service", 60)
    assert before - set(wait_for(replaced, "a replacement", 400, 0.2)) == {victim}
    assert made.metric("baton_wrong_workers_total") == wrong + 1
    after = complete(made, prompt, 8)
    assert (after.tokens, after.logprobs) == (right.tokens, pytest.approx(right.logprobs, abs=1e-3))


def change_weights_in(made, role):
    node = made.serving(role)[0]
    assert_taken_out_and_replaced(made, node.id, lambda: node.arm("change_weights"))
    assert "computes wrongly" in made.restarts[-1]
