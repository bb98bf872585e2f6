"""SGLang's schedulers on DeepSeek-V4-Flash's real pools and DSpark's, with the forward pass replaced."""

import asyncio
from types import SimpleNamespace

import pytest
import pytest_asyncio

from tests.support.engines import random_tokens, request
from tests.support.sglang_models.v4 import CROWDING, WRONG, answer, write_flash
from tests.support.sglang_workers import needs_sglang, wiping, worker_config, workers
from transfer.protocol.messages import Cause
from workers.api.request import Finish

pytestmark = [needs_sglang, pytest.mark.full, pytest.mark.asyncio(loop_scope="module")]

PLANES = {
    "kv": "kv",
    "index_k": "index_k",
    "swa": "window",
    "swa_compressor": "compressor",
    "c128_state": "compressor",
    "draft_swa": "window",
    "draft_request_row": "other",
    "first_token": "other",
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started(tmp_path_factory):
    model = write_flash(tmp_path_factory.mktemp("flash"))
    sizes = {"page_tokens": 256, "chunk_tokens": 512, "max_sequences": 4, "cache_tokens": 16384}
    options, handoff = {"swa_full_tokens_ratio": 0.5}, {"silence_seconds": 60}
    configs = [
        worker_config(role, model, options, handoff, dtype="bfloat16", **sizes)
        for role in ("prefill", "decode")
    ]
    async with workers(*configs, models="v4") as (source, sink):
        sizes = [(await end.until(lambda status: status.pages.total)).pages.total for end in (source, sink)]
        yield SimpleNamespace(source=source, sink=sink, tap=sink.taps[0], sizes=sizes)


@pytest_asyncio.fixture(loop_scope="module")
async def pair(started):
    """No test loses a page."""
    yield started
    assert [await started.source.idle(), await started.sink.idle()] == started.sizes


async def assert_right(pair, prompt, count=3):
    given = await pair.sink.ask(request(prompt, count), pair.source)
    assert given.tokens == answer(prompt, count)
    return given


async def test_every_registered_buffer_is_in_a_plane(pair):
    planes = pair.sink.engine.layout.planes
    assert {plane.name: plane.role for plane in planes} == PLANES
    # The model's 167, the drafter's three windows and its mark, and the side buffers.
    assert sum(int(plane.format.split()[0]) for plane in planes) == 167 + 4 + 10


async def test_every_live_byte_reaches_its_place(pair):
    lengths = [1, 3, 4, 127, 128, 129, 255, 256, 257, 383, 384, 512, 513, 1300]
    await asyncio.gather(*(assert_right(pair, random_tokens(length)) for length in lengths))


async def test_a_prompt_that_the_source_has_cached_in_part_arrives_whole(pair):
    start = random_tokens(600, "cached")
    await assert_right(pair, start)
    assert (await assert_right(pair, start + random_tokens(30))).cached_tokens == 512


async def test_an_answer_that_loses_its_pages_to_another_ends_so_that_it_can_be_resumed(pair):
    """SGLang cannot keep a copy of V4's pages, as it does of other models'."""
    asked = [request([CROWDING, *random_tokens(length)], 30) for length in (20, 21)]
    given = await asyncio.gather(*(pair.sink.outcome(one, pair.source) for one in asked))
    assert {each.finish for each in given} == {Finish.LENGTH, Finish.ERROR}
    for one, each in zip(asked, given, strict=True):
        tokens = [output.token for output in each.outputs if output.token is not None]
        if each.finish is Finish.ERROR:
            assert "needed for other sequences" in each.outputs[-1].error
            tokens += (await pair.sink.ask(request(one.prompt, 30, generated=tokens), pair.source)).tokens
        assert tokens == answer(one.prompt, 30)


@pytest.mark.parametrize("plane", PLANES)
async def test_a_damaged_byte_in_any_plane_is_read_again(pair, plane, monkeypatch):
    read, damaged = pair.tap.read, []

    async def read_and_damage(peer, name, theirs, ours):
        await read(peer, name, theirs, ours)
        if name == plane and not damaged:
            damaged.append(name)
            await pair.tap.damage(name, ours)

    before = await pair.sink.metric("baton_handoffs_total", outcome=Cause.DAMAGED)
    monkeypatch.setattr(pair.tap, "read", read_and_damage)
    await assert_right(pair, random_tokens(300, plane), 2)
    assert await pair.sink.metric("baton_handoffs_total", outcome=Cause.DAMAGED) == before + 1


@pytest.mark.parametrize("plane", [name for name in PLANES if name != "first_token"])
async def test_the_forward_pass_would_notice_a_plane_that_did_not_arrive(pair, plane):
    with wiping(pair.sink, plane):
        assert (await pair.sink.ask(request(random_tokens(300, plane), 2), pair.source)).tokens[1] == WRONG
