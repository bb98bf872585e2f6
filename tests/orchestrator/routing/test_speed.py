import random

import pytest

from orchestrator.routing.speed import MAX_BACKOFF, SpeedMonitor, slowdown
from transfer.pages.pool import PageCounts
from workers.api.status import WorkerStatus
from workers.api.work import Work

COSTS = 5e-3, 2e-4, 1e-6, 1e-8
"""Seconds for each of `Work.counts`."""
LIGHT = [(1, 100)]


def second_of(spans, factor=1, costs=COSTS):
    """About a second of like steps, on a worker that takes `factor` times as long as it should."""
    counts = Work.of_step(0, spans).counts
    seconds = factor * sum(cost * count for cost, count in zip(costs, counts, strict=True))
    steps = max(1, round(1 / seconds))
    return Work(steps * seconds, *(steps * count for count in counts))


class Polls:
    def __init__(self):
        self.monitor, self.totals, self.now = SpeedMonitor(avoid_seconds=10), {}, 0

    def run(self, seconds, **work):
        """Returns the slow workers. A name's first letter is its role."""
        for _ in range(seconds):
            self.now += 1
            for name, more in work.items():
                total = self.totals[name] = self.totals.get(name, Work()) + more
                status = WorkerStatus(name, name[0], 0, "f", 9, 0, 0, PageCounts(), True, False, work=total)
                self.monitor.observe(status, self.now)
        return set(self.monitor.slow)


FAST, SLOW, IDLE = second_of(LIGHT), second_of(LIGHT, 10), Work()


def test_no_load_looks_like_slowness():
    pick = random.Random(0)

    def spans():
        length, count = 10 ** pick.randint(3, 5), pick.choice((1, 1, 512))
        return [(count, length)] * pick.choice((1, 8, 256))

    for _ in range(500):
        costs = [cost * pick.choice((0.01, 1, 100)) for cost in COSTS]
        assert slowdown(second_of(spans(), 1, costs), second_of(spans(), 1, costs)) < 1 + 1e-9


@pytest.mark.parametrize("spans", [[(1, 100)] * 256, [(1, 100_000)], [(2048, 50_000)]])
def test_a_loaded_worker_is_not_slow_but_a_throttled_one_is(spans):
    assert not Polls().run(20, d1=FAST, d2=second_of(spans))
    assert Polls().run(5, d1=second_of(spans), d2=second_of(spans * 2, 10)) == {"d2"}


def test_one_stall_is_not_slowness():
    polls = Polls()
    for _ in range(5):
        polls.run(3, d1=FAST, d2=FAST)
        assert not polls.run(1, d1=FAST, d2=second_of(LIGHT, 5000))


def test_a_worker_is_compared_only_with_what_its_own_pool_did_lately():
    assert not Polls().run(20, p1=FAST, d1=SLOW, d2=SLOW)
    polls = Polls()
    polls.run(5, d1=FAST, d2=FAST)
    polls.run(100, d1=IDLE, d2=IDLE)
    assert not polls.run(20, d1=IDLE, d2=SLOW)


def test_a_worker_that_stays_slow_is_avoided_ever_longer_and_one_that_recovers_no_more():
    polls, waits = Polls(), []
    polls.run(2, d1=FAST, d2=IDLE)
    for _ in range(5):
        assert polls.run(3, d1=FAST, d2=SLOW) == {"d2"}
        began = polls.now
        while polls.run(1, d1=FAST, d2=IDLE):
            assert polls.now < 1000
        waits.append(polls.now - began)
    assert waits == [10, 20, 40, 10 * MAX_BACKOFF, 10 * MAX_BACKOFF]
    assert not polls.run(100, d1=FAST, d2=FAST)
