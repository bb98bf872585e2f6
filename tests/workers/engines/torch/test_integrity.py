"""Bits flip in a page that has left its writer. The answer is still that of an engine with no damage."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.damage import cached_page, flip, flip_bit
from tests.support.deepseek import write_variant
from tests.support.engines import hand_off, random_tokens, request, running
from tests.support.pools import metric, pools, read
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import until
from transfer.handoff.handoffs import DAMAGED_LIMIT
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import PrefillJob
from workers.api.request import Finish, Sampling
from workers.engines.torch.scheduler import Schedule
from workers.server.cold_prefixes import ColdPrefixes

STEM = random_tokens(64)
PENALIZED = Sampling(temperature=0.9, seed=7, frequency_penalty=0.5, logprobs=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def branch(number, max_tokens=6, stem=STEM):
    return request([*stem, *random_tokens(40, number)], max_tokens, PENALIZED)


async def assert_right(model, asked, answers):
    async with running(model) as quiet:
        for each, answer in zip(asked, answers, strict=True):
            right = await quiet.generate(each)
            assert answer.tokens == right.tokens
            assert answer.logprobs == pytest.approx(right.logprobs, abs=1e-4)


async def flip_stem(engine, index=1):
    await flip(engine, "kv", cached_page(engine, STEM, "kv", index))


@pytest.mark.parametrize("role", [0, 1], ids=["prefill", "decode"])
async def test_a_worker_finds_damage_in_its_cache_and_computes_again(model, role, caplog):
    async with pools(model, prefill=1, decode=1) as cluster:
        await cluster.generate(branch(0))
        await flip_stem((worker := cluster.workers[role])._engine)
        asked = [branch(n) for n in range(1, 4)]
        answers = [await cluster.generate(each) for each in asked]
        await assert_right(model, asked, answers)
        assert [metric(each, "baton_damaged_pages_total") for each in cluster.workers] == [1 - role, role]
        assert "no longer match their digests (1 in plane kv)" in caplog.text
        assert answers[-1].cached_tokens == len(STEM)
        assert worker.status().healthy
        await cluster.wait_idle()


async def test_a_source_that_hears_of_damage_evicts_the_page(model):
    """All of the job is cached, so only the sink looks at its pages."""
    async with pools(model, prefill=1, decode=1) as cluster:
        source, first = cluster.workers
        await cluster.generate(request([*STEM, 5]))
        await flip_stem(source._engine)
        await cluster.remove(first)
        sink = await cluster.add("decode")
        answer = await cluster.generate(asked := request([*STEM, 5]))
        await assert_right(model, [asked], [answer])
        assert metric(sink, "baton_handoffs_total", outcome="damaged") == 1
        await until(lambda: metric(source, "baton_damaged_pages_total") == 1, seconds=5)


async def test_every_plane_of_v4_is_checked(tmp_path):
    folder = write_variant("v4", tmp_path)
    async with running(folder) as driver:
        engine = driver.engine
        prompt = random_tokens((point := engine.layout.resume_tokens) + 3)
        right = await driver.generate(request(prompt, 2))
        read = [plane for plane in engine.layout.planes if plane.span(point)]
        assert {plane.slides for plane in read} == {False, True}
        for count, plane in enumerate(read, 1):
            await flip(engine, plane.name, cached_page(engine, prompt, plane.name, plane.span(point)[-1]))
            answer = await driver.generate(request(prompt, 2))
            assert (answer.bits, answer.cached_tokens) == (right.bits, 0), plane.name
            assert engine.stats().damaged_pages == count
        driver.assert_idle()


async def test_what_was_computed_from_a_page_goes_with_it_and_other_prompts_stay(model):
    async with running(model) as driver:
        engine, other = driver.engine, branch(9, stem=random_tokens(64, 9))
        await driver.generate_all([first := branch(0), other])
        await flip_stem(engine)
        await driver.generate(branch(1))
        assert (await driver.generate(replace(first, id="again"))).cached_tokens == len(STEM)
        assert (await driver.generate(replace(other, id="other"))).cached_tokens > len(STEM)


async def test_bystanders_in_the_step_go_on_and_a_cancelled_reader_caches_nothing(model):
    async with running(model) as driver:
        engine, step = driver.engine, driver.engine.runner.step
        await driver.generate(branch(0))
        await flip_stem(engine)
        loop, cancelled = asyncio.get_running_loop(), branch(1)
        engine.runner.step = lambda work: (
            loop.call_soon_threadsafe(engine.cancel, cancelled.id),
            step(work),
        )[1]
        engine.add(cancelled)
        asked = [branch(2), branch(3, stem=[]), branch(4)]
        answers = await driver.generate_all(asked)
        asked.append(branch(1))
        await assert_right(model, asked, [*answers, await driver.generate(asked[-1])])
        driver.assert_idle()


async def test_the_twin_of_a_page_just_computed_is_checked(model):
    """A prompt's last token is always computed, so its page is swapped for the one in the cache."""
    async with running(model) as driver:
        await driver.generate(request(STEM))
        await flip_stem(driver.engine, len(STEM) // driver.engine.layout["kv"].page_tokens - 1)
        await assert_right(model, [asked := request(STEM)], [await driver.generate(asked)])


async def test_a_page_that_came_by_handoff_keeps_the_digest_that_it_came_with(model):
    async with pools(model, prefill=1, decode=1) as cluster:
        engine = cluster.workers[1]._engine
        store, adopt = engine.store, engine._adopt

        def damage_first(sequence):
            del engine._adopt
            store.scatter("kv", [sequence.reservation.empty["kv"][1]], bytes(store.layout["kv"].page_bytes))
            adopt(sequence)

        engine._adopt = damage_first
        await cluster.generate(branch(0))
        await assert_right(model, [asked := branch(1)], [await cluster.generate(asked)])


async def test_a_sinks_own_hits_are_checked(model):
    async with running(model) as source, running(model) as sink:
        await sink.generate(branch(0))
        await flip_stem(sink.engine)
        await assert_right(model, [asked := branch(1)], [await hand_off(source, sink, asked)])
        sink.assert_idle()


async def test_a_partial_page_kept_for_a_move_is_sealed_and_not_lent_once_damaged(model):
    async with running(model) as driver:
        engine, asked = driver.engine, request(STEM[:3], 200)
        answering = asyncio.create_task(driver.generate(asked))
        await until(lambda: engine.stats().generated_tokens, period=0)
        engine.set_aside(asked.id)
        answer = await answering
        assert answer.finish is Finish.MOVED
        kept = engine._table.sequences[asked.id].tables["kv"]
        await flip(engine, "kv", page := kept[max(kept)])
        engine.recheck({"kv": [page]})
        tables, cached = await driver.prefill(Prefix([*asked.prompt, *answer.tokens[:-2]]))
        assert (cached, engine.stats().damaged_pages) == (0, 1)
        driver.unpin(tables)
        engine.cancel(asked.id)
        driver.assert_idle()


async def damage_under(engine):
    """Once an answer is running, damage its prompt's page, and let it take some tokens from that."""
    await until(lambda: engine.stats().generated_tokens, period=0)
    engine.seals.flush()
    await until(lambda: not engine.seals.busy, period=0)
    flip_bit(engine.store, "kv", cached_page(engine, STEM, "kv", 1))
    before = engine.stats().generated_tokens
    await until(lambda: engine.stats().generated_tokens > before + 2, period=0)


async def test_an_answer_that_read_a_damaged_page_ends_with_an_error_and_is_not_resumed(model):
    async with pools(model, decode=1) as cluster:
        stream = cluster.start(branch(0, 400))
        await damage_under(cluster.workers[0]._engine)
        finder = await cluster.generate(asked := branch(1))
        last = (await read(stream)).outputs[-1]
        assert last.finish is Finish.ERROR and "discard this answer" in last.error
        await assert_right(model, [asked], [finder])
        await cluster.wait_idle()


@pytest.mark.parametrize("leaves", ["moved", "preempted"])
async def test_an_answer_does_not_leave_its_damaged_pages_unnoticed(model, leaves):
    async with running(model) as driver:
        engine = driver.engine
        answering = asyncio.create_task(driver.generate(asked := branch(0, 400)))
        await damage_under(engine)
        if leaves == "moved":
            engine.set_aside(asked.id)
        else:
            scheduler, schedule = engine._scheduler, engine._scheduler.schedule

            def preempt():
                scheduler.restart(*scheduler.running)
                engine.recheck({"kv": [cached_page(engine, STEM, "kv", 1)]})
                scheduler.schedule = schedule
                return Schedule()

            scheduler.schedule = preempt
        assert (await answering).finish == "discard"
        driver.assert_idle()


async def test_a_job_whose_page_is_damaged_between_its_steps_does_not_finish(model):
    """Its sink may have read that page while it was sound, and later pages would have good digests."""
    async with running(model, chunk_tokens=32) as driver:
        engine, lengths, failures = driver.engine, [], []
        prefix = Prefix([*STEM, *random_tokens(40, 1)])
        run_model = engine._run_model

        async def damage_first(ends, drafts):
            if lengths == [32]:
                await flip_stem(engine, 0)
            await run_model(ends, drafts)

        engine._run_model = damage_first
        engine.prefill(PrefillJob("job", prefix, 0, lambda got: lengths.append(got.length), failures.append))
        await until(lambda: failures or len(prefix) in lengths)
        assert len(prefix) not in lengths and "damaged" in failures[0].detail


async def test_one_damaged_page_counts_once_however_many_sinks_find_it(model, monkeypatch):
    # As if each request had a sink of its own, and so waited for no other.
    monkeypatch.setattr(ColdPrefixes, "leader_for", lambda *_: None)
    async with pools(model, prefill=1, decode=1) as cluster:
        source, first = cluster.workers
        await cluster.generate(request([*STEM, 5]))
        await flip_stem(source._engine)
        await cluster.remove(first)
        sink = await cluster.add("decode")
        answers = asyncio.gather(*(cluster.generate(request([*STEM, 5], 2)) for _ in range(16)))
        while not answers.done():
            assert source._health_problem() is None
            await asyncio.sleep(0)
        await answers
        assert metric(sink, "baton_handoffs_total", outcome="damaged") >= DAMAGED_LIMIT
        assert metric(source, "baton_damaged_pages_total") == 1
