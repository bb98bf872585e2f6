"""Damage to each plane of both models, between real workers."""

import pytest

from tests.chaos.mayhem import PLANES
from tests.chaos.pool import pool
from tests.support.completions import complete, prompt_of
from tests.support.deepseek import write_variant
from tests.support.oracle import assert_greedy


@pytest.mark.parametrize(
    ("variant", "transport"),
    [
        ("v4", "nixl"),
        ("v32", "grpc"),
        pytest.param("v4", "grpc", marks=pytest.mark.full),
        pytest.param("v32", "nixl", marks=pytest.mark.full),
    ],
)
def test_damage_is_caught_in_flight_and_shows_behind_the_digests_back(variant, transport, tmp_path):
    model, planes = write_variant(variant, tmp_path), {"v4": PLANES, "v32": ["kv", "index_k"]}[variant]
    # The tails are part full, and the answer completes a group of each ratio.
    prompt = prompt_of(251, 0)
    with pool(model, 1, 1, transport=transport, hasty=False) as made:
        (sink,) = made.serving("decode")
        whole = complete(made, prompt, 8)
        assert_greedy(model, prompt, whole.tokens, whole.logprobs)
        for number, plane in enumerate(planes, 1):
            sink.arm("flip", plane, 1)
            again = complete(made, prompt, 8, cache_salt=f"flipped {plane}")
            assert (again.tokens, again.logprobs) == (whole.tokens, whole.logprobs), plane

            sink.arm("spoil", plane)
            spoiled = complete(made, prompt, 8, cache_salt=f"spoiled {plane}")
            assert spoiled.logprobs != pytest.approx(whole.logprobs, abs=1e-3), plane
            assert made.metric("baton_handoffs_total", outcome="damaged") == number, plane
        assert made.metric("baton_handoffs_total", outcome="committed") == 1 + 2 * len(planes)
        made.wait_idle()


def test_a_bit_flipped_in_a_workers_cache_changes_none_of_five_answers(tmp_path):
    stem, model = prompt_of(256, 0), write_variant("v4", tmp_path)
    with pool(model, 1, 1, hasty=False) as made:
        for role in ("prefill", "decode"):
            (worker,) = made.serving(role)
            complete(made, [*stem, *prompt_of(5, role)], 1, cache_salt=role)
            worker.arm("flip_at_rest", "sparse_kv", 1)
            for number in range(5):
                prompt = [*stem, *prompt_of(40, number)]
                answer, right = (complete(made, prompt, 4, cache_salt=s) for s in (role, f"{role}{number}"))
                assert (answer.tokens, answer.logprobs) == (right.tokens, right.logprobs), (role, number)
            assert made.metric("baton_damaged_pages_total", role=role) == 1
        made.wait_idle()
        assert not made.restarts
