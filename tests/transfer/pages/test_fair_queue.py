import asyncio
import random

from transfer.handoff.share_queue import ShareQueue
from transfer.pages.fair_queue import FairQueue
from transfer.pages.pool import PagePool
from transfer.protocol.shares import Shares


def test_like_work_of_one_tenant_keeps_its_order():
    queue = FairQueue(fee=10)
    taken = [queue.take(number, "", tokens)[number] for number, tokens in enumerate([1000, 900, 1100, 800])]
    assert taken == sorted(taken)


def test_a_stream_of_short_work_does_not_starve_long_work():
    queue, overtaken = FairQueue(fee=10), 0
    long = queue.take("long", "", 1000)["long"]
    while queue.take("short", "", 40)["short"] < long:
        queue.serve("short")
        queue.forget("short")
        overtaken += 1
        assert overtaken < 1000 / 50
    assert overtaken


def test_whatever_its_priorities_a_tenant_gets_no_more_than_its_share():
    for seed in range(50):
        draw, queue, priorities, passed = random.Random(seed), FairQueue(fee=10), {}, 0
        times = queue.take("other", "b", 990)
        for number in range(1000):
            priorities[number] = draw.choice((-number, -(2**31), draw.randrange(-3, 3)))
            times |= queue.take(number, "a", 90, priorities[number])
            if draw.random() < 0.6:
                first, *rest = sorted(times, key=times.get)
                if first == "other":
                    break
                own = [priorities[each] for each in (first, *rest) if each != "other"]
                assert own == sorted(own)
                queue.serve(first)
                queue.forget(first)
                del times[first]
                passed += 100
        assert passed <= 1000


async def test_handoffs_enter_fairly_and_a_tenants_own_by_priority_then_short_ones_first():
    queue, order = ShareQueue(Shares({"kv": PagePool(10)}, 0.5)), []

    async def handoff(name, tenant, tokens, priority=0):
        async with queue.enter("source", {"kv": 5}, priority, tenant, tokens) as leave:
            order.append(name)
            await asyncio.sleep(0)
            leave()

    await asyncio.gather(
        *(handoff(f"a{number}", "a", 5000) for number in range(4)),
        handoff("b", "b", 5000),
        handoff("short", "a", 10),
        handoff("urgent", "a", 90_000, priority=-(2**31)),
    )
    assert order == ["a0", "b", "urgent", "short", "a1", "a2", "a3"]
