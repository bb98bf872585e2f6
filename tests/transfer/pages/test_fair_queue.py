import asyncio

from transfer.handoff.share_queue import ShareQueue
from transfer.pages.fair_queue import FairQueue
from transfer.pages.pool import PagePool
from transfer.protocol.shares import Shares


def test_like_work_of_one_tenant_keeps_its_order():
    queue = FairQueue(fee=10)
    taken = [queue.take(number, "", tokens) for number, tokens in enumerate([1000, 900, 1100, 800])]
    assert taken == sorted(taken)


def test_a_stream_of_short_work_does_not_starve_long_work():
    queue, overtaken = FairQueue(fee=10), 0
    long = queue.take("long", "", 1000)
    while queue.take("short", "", 40) < long:
        queue.serve("short")
        overtaken += 1
        assert overtaken < 1000 / 50
    assert overtaken


async def test_handoffs_enter_by_priority_then_fairly_and_short_ones_first():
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
        handoff("urgent", "a", 90_000, priority=-1),
    )
    assert order == ["a0", "urgent", "short", "a1", "b", "a2", "a3"]
