"""V4's real cache with its own drafters, DSpark and MTP, under vLLM 0.35's scheduler."""

from dataclasses import replace

import numpy as np
import pytest
import pytest_asyncio

from tests.support.engines import Answer, random_tokens
from tests.support.v4_workers import ON_NEWEST, assert_answered, assert_right, greedy, turn, v4_pair

pytestmark = [
    pytest.mark.skipif(not ON_NEWEST, reason="needs vLLM 0.35: run `make test-vllm-newest`"),
    pytest.mark.asyncio(loop_scope="module"),
]

DSPARK = {"method": "dspark", "num_speculative_tokens": 5}
# Each with what the source adds to it.
SPECULATIONS = [
    pytest.param((DSPARK, {}), id="dspark"),
    pytest.param((DSPARK, {"prefill_context_kv_only": True}), id="context only", marks=pytest.mark.full),
    pytest.param(({"method": "mtp", "num_speculative_tokens": 2}, {}), id="mtp", marks=pytest.mark.full),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=SPECULATIONS)
async def pair(tmp_path_factory, request):
    speculation, of_source = request.param
    async with v4_pair(tmp_path_factory.mktemp("flash"), "nixl", speculation, of_source) as started:
        started.method = speculation["method"]
        yield started


@pytest.fixture(autouse=True)
def every_hit_is_checked(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname in ("WARNING", "ERROR")]


async def drafts(worker):
    outcomes = "accepted", "rejected"
    return np.array([await worker.metric("baton_drafted_tokens_total", outcome=each) for each in outcomes])


async def test_the_drafters_layers_are_in_the_planes(pair):
    device, planes = pair.sink.device, pair.sink.engine.layout.planes
    assert len(device.drafter) == {"dspark": 3, "mtp": 1}[pair.method]
    assert len(device.caches) == 167 + len(device.drafter)
    assert sum(plane.page_bytes for plane in planes) == sum(cache[0].size for cache in device.bytes.values())


async def test_every_live_byte_is_right_with_drafts_accepted_and_rejected(pair):
    lengths = [2, 5, 65, 129, 250, 256, 257, 258, 450]
    before, computed = await drafts(pair.sink), await pair.sink.metric("baton_prompt_tokens_total")
    await assert_right(pair, *(greedy(random_tokens(length, seed=length), 16) for length in lengths))
    assert await pair.sink.metric("baton_prompt_tokens_total") - computed == len(lengths)
    assert (await drafts(pair.sink) > before).all()


async def test_the_check_sees_a_drafters_layer_that_did_not_travel(pair):
    """The control."""
    device = pair.sink.device
    lost = max(device.drafter)
    (group,) = (number for number, layers in enumerate(device.groups) if lost in layers)

    def lose(plan):
        for new in plan.scheduled_new_reqs:
            device.bytes[lost][new.block_ids[group]] = 0

    device.before_step = lose
    await pair.sink.ask(greedy(random_tokens(40, seed=1), 1), pair.source)
    device.before_step = lambda plan: None
    wrong, device.wrong = device.wrong, []
    assert wrong == [(lost, 39)]


@pytest.mark.parametrize("length", [497, 505, 512, 513])
async def test_a_next_turn_resumes_within_an_answer_that_was_drafted(pair, length):
    prompt = random_tokens(length, seed=length)
    prompt += [*(await turn(pair, prompt, 30))[0].tokens, *random_tokens(20)]
    answer, _, computed = await turn(pair, prompt, 8)
    assert answer.cached_tokens == 512
    assert computed <= len(prompt) - 512 + 2


async def test_a_prompt_that_parts_from_another_right_after_a_resume_point(pair):
    """MTP's last entry before that point is then another."""
    stem = random_tokens(256, seed=2)
    for rest in ([1, 1, 1], [2, 1, 1], [3]):
        await assert_right(pair, greedy(stem + rest, 4))


async def test_a_sequence_moves_with_drafts_in_flight(pair):
    asked = greedy(random_tokens(250, seed=3), 1000)
    async with pair.source.stopped(asked, after=12) as begun:
        moved = replace(asked, max_tokens=len(begun.tokens) + 8, generated=begun.tokens, moved=True)
        rest = await pair.sink.ask(moved, pair.source)
    await assert_answered(pair, [moved], [Answer(begun.outputs + rest.outputs)])


@pytest.mark.full
async def test_more_than_fits_is_still_right(pair):
    await assert_right(pair, *(greedy(random_tokens(150 + 37 * i, seed=4), 24) for i in range(10)))
