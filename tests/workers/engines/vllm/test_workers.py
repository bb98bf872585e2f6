"""Two workers on real vLLM and a tiny model with sliding and full groups. The sink is in this process."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import pytest_asyncio

from tests.support.engines import Answer, random_tokens, request
from tests.support.request_fields import check_limits, check_min_p, check_prompt_scores
from tests.support.vllm_workers import (
    BLOCK,
    Remote,
    Tap,
    needs_vllm,
    stop_here,
    worker_config,
    worker_process,
    write_hybrid,
)
from tests.support.waiting import until
from tests.support.weights import change_weights
from workers.api.request import Finish, Sampling, ThinkingBudget
from workers.engines.registry import load_engine
from workers.server.probing.answers import distance, probe
from workers.server.probing.rounding import Rounding
from workers.server.worker import Worker

pytestmark = [needs_vllm, pytest.mark.asyncio(loop_scope="module")]

_salts = (b"quiet %d" % n for n in itertools.count())


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair(tmp_path_factory):
    model = write_hybrid(tmp_path_factory.mktemp("hybrid"))
    async with worker_process(worker_config("prefill", model, lease_seconds=6)) as ready:
        config = worker_config("decode", model, silence_seconds=60)
        engine, (shard,) = await asyncio.to_thread(load_engine, config)
        tap = Tap(shard)
        worker = Worker(config, engine, [tap])
        await worker.start()
        sink, source = Remote(worker.address), await ready()
        yield SimpleNamespace(
            model=model, sink=sink, source=source, tap=tap, engine=engine, blocks=await sink.idle()
        )
        await sink.client.close()
        await stop_here(worker, engine)


async def quiet(pair, asked):
    """The answer of one vLLM that computes the whole prompt."""
    return await pair.sink.ask(replace(asked, id=f"{asked.id} alone", salt=next(_salts)))


def assert_same(answer, expected):
    assert answer.tokens == expected.tokens
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


async def assert_nothing_lost(pair):
    assert await pair.sink.idle() == await pair.source.idle() == pair.blocks


async def test_the_layout_has_a_sliding_and_a_full_plane(pair):
    planes = {plane.role: plane.lookback for plane in pair.engine.layout.planes}
    assert planes == {"window": 47, "kv": None}


async def test_a_probe_is_neither_cached_nor_counted_and_shows_changed_weights(pair):
    # Long enough to fill blocks.
    asked = replace(probe(0, 512), prompt=random_tokens(2 * BLOCK + 2))

    async def counts():
        names = "baton_prompt_tokens_total", "baton_generated_tokens_total", "baton_handoffs_total"
        works = [(await end.client.status()).work for end in (pair.sink, pair.source)]
        return works, [await end.metric(name) for end in (pair.sink, pair.source) for name in names]

    before, first = await counts(), await pair.sink.ask(asked)
    for sources in ([pair.source], [pair.source], []):
        answer = await pair.sink.ask(asked, *sources)
        assert answer.cached_tokens == 0
        assert distance(answer.outputs, first.outputs) < Rounding.SMALL.tolerance
    assert await counts() == before
    change_weights(pair.engine)
    try:
        assert distance((await pair.sink.ask(asked)).outputs, first.outputs) > Rounding.SMALL.tolerance
    finally:
        change_weights(pair.engine)
    await assert_nothing_lost(pair)


async def test_sixteen_at_once_match_one_worker_and_the_sink_computes_one_token_each(pair):
    lengths = [2, 31, 32, 33, 34, 48, 49, 64, 65, 80, 81, 128, 129, 130, 257, 500]
    asked = [request(random_tokens(length), 12) for length in lengths]
    before = await pair.sink.metric("baton_prompt_tokens_total")
    answers = await asyncio.gather(*(pair.sink.ask(one, pair.source) for one in asked))
    assert await pair.sink.metric("baton_prompt_tokens_total") - before == len(asked)
    for answer, one in zip(answers, asked, strict=True):
        assert_same(answer, await quiet(pair, one))
    await assert_nothing_lost(pair)


async def test_the_sinks_prefix_hits_are_not_sent_again(pair):
    async def moved(prompt, **fields):
        asked = request(prompt, **fields)
        before = await pair.sink.metric("baton_transfer_bytes_total", plane="kv")
        answer = await pair.sink.ask(asked, pair.source)
        after = await pair.sink.metric("baton_transfer_bytes_total", plane="kv")
        assert_same(answer, await quiet(pair, asked))
        return (after - before) / page_bytes, answer.cached_tokens

    (page_bytes,) = (plane.page_bytes for plane in pair.engine.layout.planes if plane.role == "kv")
    start = random_tokens(6 * BLOCK + 5, seed=1)
    assert await moved(start) == (7, 0)
    assert await moved(start + random_tokens(40)) == (2, 6 * BLOCK)
    assert await moved(start) == (1, 6 * BLOCK)
    assert await moved(start, salt=b"another tenant") == (7, 0)


async def test_a_resumed_request_goes_on_with_the_same_draws_penalties_and_grammar(pair):
    sampling = Sampling(1.2, 50, 0.95, 0.5, 0.7, 1.2, {70: 2.0}, seed=2**64 - 1, logprobs=0)
    for grammar in (None, "start: /([a-f]{5}[0-9]{3}){3}/"):
        asked = request(random_tokens(200, seed=2), 24, sampling, grammar=grammar)
        whole = await quiet(pair, asked)
        for sources in ([], [pair.source]):
            resumed = replace(
                asked, id=f"resumed {len(sources)}", generated=whole.tokens[:11], salt=next(_salts)
            )
            rest = await pair.sink.ask(resumed, *sources)
            assert (rest.tokens, rest.finish) == (whole.tokens[11:], whole.finish)


async def test_limits_and_scores_hold_through_a_handoff_the_cache_and_a_resume(pair):
    async def ask(asked, handoff):
        return await pair.sink.ask(asked, *[pair.source] * handoff)

    await check_limits(ask, pair.model)
    await check_min_p(ask)
    await check_prompt_scores(ask)
    await assert_nothing_lost(pair)


@pytest.mark.full
async def test_a_distant_budget_holds_although_the_first_steps_have_no_mask(pair):
    budget, sampling = ThinkingBudget(270, "", "!", [3]), Sampling(temperature=0, logit_bias={70: 100.0})
    answer = await pair.sink.ask(request([5], 273, sampling, thinking_budget=budget))
    assert answer.tokens == [70] * 270 + [3, 70, 70]


@pytest.mark.parametrize("interval", [0, BLOCK], ids=["by default", "every window kept"])
async def test_the_windows_of_a_pulled_prompt_and_of_its_answer_stay_cached(pair, monkeypatch, interval):
    # What the option `prefix_cache_retention_interval` sets.
    monkeypatch.setattr(pair.engine._scheduler.kv_cache_manager.coordinator, "retention_interval", interval)
    first = request(random_tokens(4 * BLOCK - 2), 4 * BLOCK + 8, salt=next(_salts))
    tokens = [*first.prompt, *(await pair.sink.ask(first, pair.source)).tokens]
    for length, blocks in ((4 * BLOCK - 1, 3), (7 * BLOCK + 3, 7 if interval else 3), (len(tokens), 8)):
        asked = request(tokens[:length], 1, salt=first.salt)
        answer = await pair.sink.ask(asked)
        assert answer.cached_tokens == blocks * BLOCK
        assert_same(answer, await quiet(pair, asked))
    await assert_nothing_lost(pair)


async def computed_by(pair):
    return np.array([await worker.metric("baton_prompt_tokens_total") for worker in (pair.source, pair.sink)])


async def test_the_source_fetches_what_the_sink_holds_of_the_last_turn(pair):
    first = request(random_tokens(100), 70, salt=next(_salts))
    prompt = [*first.prompt, *(await pair.sink.ask(first)).tokens, *random_tokens(40)]
    asked, held = request(prompt, salt=first.salt), 5 * BLOCK
    before = await computed_by(pair)
    answer = await pair.sink.ask(asked, pair.source)
    assert answer.cached_tokens == held
    # The fetch costs each worker one token.
    assert list(await computed_by(pair) - before) == [len(prompt) - 1 - held + 1, 1 + 1]
    assert_same(answer, await quiet(pair, asked))
    await assert_nothing_lost(pair)


async def test_a_moved_sequence_goes_on_from_the_leaving_workers_prefix_cache(pair):
    leaving, other = pair.sink, pair.source
    sampling = Sampling(seed=7, logprobs=0, frequency_penalty=0.5)
    asked = request(random_tokens(100), 3000, sampling, salt=next(_salts))
    async with leaving.stopped(asked, after=70) as begun:
        moved = replace(asked, max_tokens=len(begun.tokens) + 10, generated=begun.tokens, moved=True)
        before = await computed_by(pair)
        rest = await other.ask(moved, leaving)
    pulled = len(asked.prompt) + len(begun.tokens) - 1
    held = (pulled - 1) // BLOCK * BLOCK
    assert list(await computed_by(pair) - before) == [1, pulled - held]
    whole = await quiet(pair, replace(asked, max_tokens=moved.max_tokens))
    assert_same(Answer(begun.outputs + rest.outputs), whole)
    await assert_nothing_lost(pair)


async def test_a_reservation_that_proves_all_cached_yields_its_blocks_to_an_urgent_request(pair, monkeypatch):
    asked = request(random_tokens(20 * BLOCK + 1), salt=next(_salts))
    urgent = request(random_tokens(400), salt=next(_salts), priority=-1)
    reserve, blocks = pair.engine.reserve, pair.engine.pins[pair.engine.layout.planes[0].name]
    ballast, later = [], []

    async def reserve_behind_a_twin(request):
        # A twin of the same priority would wait for this request's pages.
        await pair.sink.ask(replace(request, id="twin", priority=-1))
        reservation = await reserve(request)
        assert not any(reservation.empty.values())
        # The urgent request fits only with the blocks that the reservation holds.
        held = {page for table in reservation.hits.values() for page in table.values()}
        ballast.extend([page for page in range(1, blocks.size) if page not in held][12:])
        blocks.pin(ballast)
        later.extend([await computed_by(pair), asyncio.create_task(pair.sink.ask(urgent))])
        await until(lambda: pair.engine.stats().waiting)
        return reservation

    monkeypatch.setattr(pair.engine, "reserve", reserve_behind_a_twin)
    try:
        async with asyncio.timeout(30):
            answer = await pair.sink.ask(asked, pair.source)
            before, urgent_answer = later[0], await later[1]
    finally:
        blocks.unpin(ballast)
    computed = len(urgent.prompt) + len(asked.prompt) - answer.cached_tokens
    assert list(await computed_by(pair) - before) == [0, computed]
    assert_same(answer, await quiet(pair, asked))
    assert_same(urgent_answer, await quiet(pair, urgent))
    await assert_nothing_lost(pair)


async def test_a_request_that_no_worker_could_serve_is_refused_before_any_handoff(pair):
    most = pair.engine.max_length
    problems = {
        "the prompt is empty": [],
        f"{most} tokens leave no room for an answer: this worker holds at most {most}": [5] * most,
    }
    before = await pair.sink.metric("baton_handoffs_total")
    for problem, prompt in problems.items():
        (output,) = (await pair.sink.outcome(request(prompt), pair.source)).outputs
        assert (output.finish, output.error) == (Finish.INVALID, problem)
    assert await pair.sink.metric("baton_handoffs_total") == before
    await assert_nothing_lost(pair)


async def test_a_block_that_is_lost_or_in_two_states_shows_in_the_total(pair):
    sink, pool = pair.sink, pair.engine._scheduler.kv_cache_manager.block_pool
    assert await sink.idle() == pair.blocks == len(pool.blocks) - 1
    block = pool.free_block_queue.popleft()
    await sink.until(lambda status: status.pages.total == pair.blocks - 1)
    pool.free_block_queue.append(block)
    block.ref_cnt += 1
    await sink.until(lambda status: status.pages.total == pair.blocks + 1)
    block.ref_cnt -= 1
    await sink.until(lambda status: status.pages.total == pair.blocks)


async def survives(pair, faults, *outcomes):
    """Returns how many prompt tokens the sink computed."""

    async def failures():
        return sum([await pair.sink.metric("baton_handoffs_total", outcome=outcome) for outcome in outcomes])

    asked = request(random_tokens(300), salt=next(_salts))
    expected = await quiet(pair, asked)
    failed = await failures()
    computed = await pair.sink.metric("baton_prompt_tokens_total")
    pair.tap.faults = faults
    assert_same(await pair.sink.ask(asked, pair.source), expected)
    pair.tap.faults = []
    assert await failures() > failed
    computed = await pair.sink.metric("baton_prompt_tokens_total") - computed
    # What the failed attempt wrote is not in the prefix cache either.
    again = await pair.sink.ask(replace(asked, id="again"))
    assert again.cached_tokens == 288
    assert_same(again, expected)
    return computed


@pytest.mark.parametrize(("reads", "computed"), [(1, 1), (100, 300)], ids=["retried", "recomputed"])
async def test_a_byte_damaged_in_flight(pair, reads, computed):
    assert await survives(pair, [pair.tap.damage] * reads, "damaged") == computed
    await assert_nothing_lost(pair)


async def damage_cached(pair, asked, role):
    """In the last block of a plane that a request would hit on the worker in this process."""
    engine = pair.engine
    (plane,) = (plane.name for plane in engine.layout.planes if plane.role == role)
    await until(lambda: not engine.seals.busy)
    hit = engine._scheduler.kv_cache_manager.get_computed_blocks(engine._request_sequence(asked).native)[0]
    await pair.tap.damage(plane, [hit.blocks[engine._adapter._cache.groups[plane]][-1].block_id])


@pytest.mark.parametrize("role", ["kv", "window"])
@pytest.mark.parametrize("damaged", ["prefill", "decode"])
async def test_a_block_damaged_in_the_cache_changes_none_of_five_answers(pair, damaged, role):
    here = pair.sink
    decode, prefill = (here, pair.source) if damaged == "decode" else (pair.source, here)
    stem, salt = random_tokens(4 * BLOCK + 1, seed=3), next(_salts)
    sampling = Sampling(seed=7, logprobs=0, frequency_penalty=0.5)
    asked = [request([*stem, *random_tokens(40, n)], 6, sampling, salt=salt) for n in range(5)]
    await decode.ask(request(stem, salt=salt), prefill)
    before = await here.metric("baton_damaged_pages_total")
    await damage_cached(pair, asked[0], role)
    answers = await asyncio.gather(*(decode.ask(one, prefill) for one in asked))
    for answer, one in zip(answers, asked, strict=True):
        assert_same(answer, await quiet(pair, one))
    assert await here.metric("baton_damaged_pages_total") == before + 1
    await assert_nothing_lost(pair)


@pytest.mark.parametrize("found_by", ["recheck", "move"])
async def test_an_answer_that_read_a_damaged_block_is_discarded(pair, monkeypatch, found_by):
    engine = pair.engine
    asked = request(random_tokens(4 * BLOCK + 1, seed=4), 60, salt=next(_salts))
    before, step = engine.stats(), engine._executor.forward

    async def damage_once(queued):
        await step(queued)
        if engine.stats().generated_tokens - before.generated_tokens == 5 and not struck:
            struck.append(True)
            await damage_cached(pair, asked, "kv")
            if found_by == "move":
                engine.set_aside(asked.id)
            else:
                engine.recheck({name: range(pins.size) for name, pins in engine.pins.items()})

    struck, outputs, deliver = [], [], engine._table.add_output
    monkeypatch.setattr(engine._executor, "forward", damage_once)
    monkeypatch.setattr(engine._table, "add_output", lambda each: (outputs.append(each), deliver(each)))
    engine.add(asked)
    await until(lambda: outputs and outputs[-1].finish)
    assert outputs[-1].finish == "discard"
    assert engine.stats().damaged_pages == before.damaged_pages + 1
    await assert_nothing_lost(pair)


async def test_a_lapsed_lease_frees_an_idle_sources_blocks(pair):
    async def until_unpinned():
        source = Remote(pair.source.address)
        await source.idle()
        await source.client.close()

    async def freeze(plane, pages):
        # Blocks the sink's loop, and so its heartbeats.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, until_unpinned()).result()

    await survives(pair, [freeze], "lapsed")
    await assert_nothing_lost(pair)


async def test_a_killed_source_ends_in_a_recomputed_prompt(pair):
    async def kill(plane, pages):
        pair.source.process.kill()
        await pair.source.process.wait()

    assert await survives(pair, [kill], "unreachable") == 300
    assert await pair.sink.idle() == pair.blocks
