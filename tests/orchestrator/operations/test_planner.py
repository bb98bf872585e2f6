"""The planner against a queueing model of the pools, in which a new worker takes a minute to start."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from orchestrator.operations.planner import (
    TICKS_TO_GROW,
    TICKS_TO_SHRINK,
    Observation,
    PoolLoad,
    Targets,
    plan,
)

TARGETS = Targets(first_token_seconds=2, token_gap_seconds=0.05, budget=12)
START_TICKS = 12


def run(trace, targets=TARGETS, start=(1, 1), seed=0):
    """`trace` has each tick's demand on prefill and decode, in workers at their target. Gives the sizes."""
    noise = random.Random(seed)
    sizes = dict(zip(("prefill", "decode"), start, strict=True))
    history, streaks = [sizes], {}
    for demand in trace:
        ready = {role: min(past[role] for past in history[-START_TICKS:]) for role in sizes}
        load = {
            role: d / ready[role] * noise.uniform(0.9, 1.1) for role, d in zip(sizes, demand, strict=True)
        }
        pools = {
            role: PoolLoad(sizes[role], ready[role], int(load[role] > 1), 4 * ready[role]) for role in sizes
        }
        seen = Observation(pools, load["prefill"] * 2 or None, load["decode"] * 0.05 or None)
        sizes, streaks = plan(seen, streaks, targets)
        history.append(sizes)
    return [(sizes["prefill"], sizes["decode"]) for sizes in history]


def changes(history):
    return sum(before != after for before, after in pairwise(history))


def test_each_pool_grows_for_its_own_target():
    assert run([(3.5, 0.5)] * 100)[-1] == (4, 1)
    assert run([(0.5, 3.5)] * 100)[-1] == (1, 4)


def test_the_budget_counts_the_gpus_of_each_pools_workers():
    targets = Targets(2, 0.05, budget=11, costs={"prefill": 1, "decode": 4})
    assert run([(20, 0.5)] * 200, targets)[-1] == (7, 1)
    assert run([(0.5, 20)] * 200, targets)[-1] == (1, 2)
    assert run([(0.5, 20)] * 200, targets, start=(7, 1))[-1][1] == 2
    assert all(p + 4 * d <= 11 for p, d in run([(20, 20)] * 200, targets, start=(3, 3))[1:])


@pytest.mark.parametrize("demand", [1.0, 1.4, 2.0, 2.1, 2.8, 3.0])
def test_steady_demand_never_flaps_even_on_a_boundary(demand):
    for sizes in zip(*run([(demand, demand)] * 2000), strict=True):
        assert list(sizes) == sorted(sizes)
        assert demand <= sizes[-1] <= demand + 2


def test_short_bursts_change_nothing():
    assert changes(run(([(9, 9)] * (TICKS_TO_GROW - 1) + [(0.5, 0.5)] * 3) * 100)) == 0


def test_workers_stay_between_bursts_and_leave_after_the_last():
    bursts = ([(3.5, 3.5)] * 30 + [(0, 0)] * (TICKS_TO_SHRINK - 10)) * 10
    history = run(bursts + [(0, 0)] * 4 * TICKS_TO_SHRINK)
    assert set(history[200 : len(bursts)]) == {(4, 4)}
    assert history[-1] == (1, 1)


def test_a_spent_budget_moves_to_the_pool_that_needs_it():
    history = run([(20, 0.5)] * 100 + [(0.5, 20)] * 200)
    assert (history[100], history[-1]) == ((11, 1), (1, 11))


def test_pools_past_the_budget_are_cut_to_it():
    assert sum(run([(9, 9)], start=(10, 10))[-1]) == TARGETS.budget


@pytest.mark.parametrize("seed", range(10))
def test_bursty_traces_keep_the_budget_and_change_seldom(seed):
    draw = random.Random(seed)
    trace = [
        d for _ in range(40) for d in [(draw.expovariate(0.4), draw.expovariate(0.4))] * draw.randint(1, 60)
    ]
    history = run(trace, seed=seed)
    assert all(min(sizes) >= 1 and sum(sizes) <= TARGETS.budget for sizes in history)
    assert 0 < changes(history) < len(trace) / 15


@pytest.mark.parametrize(
    ("pools", "first_token", "expected"),
    [
        pytest.param(
            {"prefill": PoolLoad(1, 1, 0, 1), "decode": PoolLoad(1, 1, 9, 1)},
            8,
            {"prefill": 1, "decode": 2},
            id="no room to decode",
        ),
        pytest.param(
            {"prefill": PoolLoad(1, 1, 9, 1), "decode": PoolLoad(1, 1, 9, 1)},
            8,
            {"prefill": 2, "decode": 1},
            id="prefill queues",
        ),
        pytest.param(
            {"prefill": PoolLoad(3, 3, 9, 3), "decode": PoolLoad(1, 1, 9, 1)},
            None,
            {"prefill": 3, "decode": 1},
            id="stalled is not idle",
        ),
        pytest.param({"decode": PoolLoad(1, 1, 0, 2)}, 8, {"decode": 2}, id="no prefill pool"),
    ],
)
def test_slow_first_tokens_are_laid_at_the_right_pool(pools, first_token, expected):
    streaks, seen, sizes = {}, Observation(pools, first_token, 0.045), []
    for _ in range(TICKS_TO_SHRINK):
        planned, streaks = plan(seen, streaks, TARGETS)
        sizes.append(planned)
    assert sizes[TICKS_TO_GROW - 1] == sizes[-1] == expected


@pytest.mark.parametrize(
    ("waiting", "prefilling", "expected"),
    [
        pytest.param(9, 0, {"prefill": 2, "decode": 4}, id="the decode caches are full"),
        pytest.param(9, 2, {"prefill": 4, "decode": 2}, id="every prefill worker is busy"),
        pytest.param(1, 1, {"prefill": 2, "decode": 2}, id="one long prompt"),
    ],
)
def test_with_quick_steps_the_queue_tells_which_pool_is_short(waiting, prefilling, expected):
    pools = {"prefill": PoolLoad(2, 2, 0, prefilling), "decode": PoolLoad(2, 2, waiting, 4)}
    streaks = {}
    for _ in range(TICKS_TO_GROW):
        sizes, streaks = plan(Observation(pools, 8, 0.01), streaks, TARGETS)
    assert sizes == expected


BUSY, FULL = PoolLoad(2, 2, 0, 2), PoolLoad(2, 2, 0, 8)


def after(ticks, prefill, decode, first_token=8, gap=0.04, stalled=0):
    streaks, seen = {}, Observation({"prefill": prefill, "decode": decode}, first_token, gap, stalled)
    for _ in range(ticks):
        sizes, streaks = plan(seen, streaks, TARGETS)
    return sizes["prefill"], sizes["decode"]


def test_the_pool_for_which_the_routers_queue_grows():
    assert after(TICKS_TO_GROW, BUSY, replace(FULL, queued=100), gap=0.001) == (2, 4)
    assert after(TICKS_TO_GROW, replace(BUSY, queued=100), replace(FULL, waiting=4)) == (4, 2)


def test_a_queue_from_which_nothing_starts_is_no_idleness():
    queue = {"decode": replace(FULL, queued=9), "first_token": None, "gap": 0.001}
    assert after(TICKS_TO_GROW, BUSY, **queue, stalled=5)[1] == 4
    assert after(TICKS_TO_SHRINK, BUSY, **queue, stalled=1)[1] == 2
    assert after(TICKS_TO_SHRINK, BUSY, **queue | {"first_token": 0.1})[1] == 2


def test_late_tokens_buy_no_worker_that_would_be_idle():
    idle = {"prefill": PoolLoad(2, 2, 9, 1, idle=1), "decode": PoolLoad(2, 2, 9, 4, idle=1), "gap": 1}
    assert after(TICKS_TO_GROW, **idle) == (2, 2)
    assert after(TICKS_TO_SHRINK, **idle) == (1, 1)
    assert after(TICKS_TO_GROW, BUSY, PoolLoad(2, 2, 0, 3), gap=1) == (2, 3)


def test_an_empty_prefill_pool_stays_empty_and_decode_answers_for_first_tokens():
    assert after(TICKS_TO_GROW, PoolLoad(0, 0, 0, 0), FULL) == (0, 4)
