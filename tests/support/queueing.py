"""What the queue of every engine must do. Each check takes an idle engine, and `ask(request) -> Answer`."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.engines import random_tokens, request
from tests.support.waiting import until
from transfer.pages.reservations import NoRoom
from workers.api.request import Finish, Sampling


def _request(length, seed, count=2, **fields):
    return request(random_tokens(length, seed), count, Sampling(temperature=0), **fields)


async def check_that_quarantine_blocks_nothing_that_fits(engine, ask, tokens):
    """The engine's pool holds `tokens` tokens. 40% of them go into quarantine."""
    lost = await engine.reserve(_request(tokens * 4 // 10, "lost"))
    reserving = asyncio.create_task(engine.reserve(_request(tokens * 7 // 10, "reserving")))
    await asyncio.sleep(0)
    engine.quarantine(lost)
    async with asyncio.timeout(30):
        with pytest.raises(NoRoom):
            await reserving
        with pytest.raises(NoRoom):
            await engine.reserve(_request(tokens * 7 // 10, "late"))
        # One is too long from the start, and one grows too long. Being urgent, they head the queue.
        for large in _request(tokens * 7 // 10, "large"), _request(tokens // 2, "growing", tokens // 4):
            refused = asyncio.create_task(ask(replace(large, priority=-1)))
            await _until_parked(engine)
            assert (await ask(_request(20, large.id))).finish is Finish.LENGTH
            assert not refused.done()
            engine.refuse_oversized()
            last = (await refused).outputs[-1]
            assert last.finish is Finish.ERROR
            assert "quarantine" in last.error
        patient = asyncio.create_task(ask(_request(tokens * 7 // 10, "patient")))
        await _until_parked(engine)
        engine.release(lost)
        assert (await patient).finish is Finish.LENGTH


async def _until_parked(engine):
    for _ in range(3):
        await until(lambda: (engine.stats().running, engine.stats().waiting) == (0, 1))
        await asyncio.sleep(0.01)


async def check_that_priority_stays_within_a_tenant(engine, ask, tokens):
    """No two of the prompts fit together, and a reservation keeps all waiting until the last has come."""
    length, order = tokens * 6 // 10, []

    async def note(name, tenant, priority):
        await ask(_request(length, name, tenant=tenant, priority=priority))
        order.append(name)

    gate = await engine.reserve(_request(length, "gate", tenant="c"))
    arrivals = [("idle", "a", 0), *((f"urgent {n}", "a", -(2**31)) for n in range(3)), ("other", "b", 5)]
    asked = []
    for arrival in arrivals:
        asked.append(asyncio.create_task(note(*arrival)))
        await until(lambda: engine.stats().waiting == len(asked))
    engine.release(gate)
    await asyncio.gather(*asked)
    assert order == ["urgent 0", "other", "urgent 1", "urgent 2", "idle"]
