"""A request goes only to a worker that honours its fields, and keeps them when it changes worker."""

import asyncio
from dataclasses import replace

import pytest

from orchestrator.routing.backend import Unavailable
from tests.support.fake_workers import World
from tests.support.waiting import until
from workers.api import wire
from workers.api.request import FEATURES, Finish, Request, Sampling, ThinkingBudget

PLAIN = Request("r", [1, 2, 3], 5, stop_tokens=[], generated=[])
USING = {
    "min_p": replace(PLAIN, sampling=Sampling(min_p=0.25)),
    "min_tokens": replace(PLAIN, min_tokens=2),
    "thinking_budget": replace(PLAIN, thinking_budget=ThinkingBudget(0, "<a>", "</a>", [4, 5])),
    "prompt_logprobs": replace(PLAIN, prompt_logprobs=0),
}


@pytest.mark.parametrize("feature", FEATURES)
async def test_an_older_worker_never_gets_a_field_that_it_would_ignore(feature):
    asked, world = USING[feature], World(replacement=0.05)
    assert wire.decode_start(wire.encode_start(asked, [])) == asked
    await world.list("d0", "p0")
    await until(lambda: world.router.ready)
    with pytest.raises(Unavailable, match=feature):
        world.router.generate([PLAIN, asked])

    for name in ("d1", "d2"):
        world.add(name, features=frozenset(FEATURES))
    await world.list("d0", "d1", "d2", "p0")
    await until(lambda: len(world.router._policy.decode.members) == 3)
    (stream,) = world.router.generate([asked])
    world["d1"].step()
    world["d1"].die()
    await until(lambda: world["d2"].started)
    (_, first_sources), (resumed, sources) = world["d1"].started + world["d2"].started
    assert (first_sources, sources) == ([] if feature == "prompt_logprobs" else ["p0"], ["p0"])
    assert (resumed.features, resumed.scores_prompt) == ({feature}, False)

    world["d2"].die()
    async with asyncio.timeout(20):
        *_, last = [output async for output in stream]
    assert last.finish is Finish.ERROR and feature in last.error
    assert not world["d0"].started
    await world.router.close()
