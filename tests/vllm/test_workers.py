"""Two workers on real vLLM and a tiny model with sliding and full groups. The sink is in this process."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio

from tests.support.engines import random_tokens, request
from tests.support.vllm_workers import (
    BLOCK,
    Remote,
    Tap,
    needs_vllm,
    worker_config,
    worker_process,
    write_hybrid,
)
from workers.engines import load_engine
from workers.request import Sampling
from workers.server import Worker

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
        yield SimpleNamespace(sink=sink, source=source, tap=tap, engine=engine, blocks=await sink.idle())
        await sink.client.close()
        await worker.stop()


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
