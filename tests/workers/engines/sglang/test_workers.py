"""A prefill and a decode worker on real SGLang and a tiny model. The reference is transformers."""

import asyncio
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio
import torch

from tests.support.engines import random_tokens, request
from tests.support.oracle import assert_greedy, distributions
from tests.support.request_fields import check_limits, check_min_p, check_penalties
from tests.support.sglang_workers import CHUNK, PAGE, needs_sglang, worker_config, workers, write_model
from tests.support.tiny_llama import EOS
from tests.support.waiting import until
from transfer.protocol.messages import Cause
from workers.api.request import Finish, Sampling
from workers.engines.base.warm_up import warm_up_batches
from workers.engines.sglang.planes import FIRST_TOKEN
from workers.server.probing.answers import distance, probe
from workers.server.probing.rounding import Rounding
from workers.server.warm_up import WarmUp

pytestmark = [needs_sglang, pytest.mark.asyncio(loop_scope="module")]

OPTIONS = [
    pytest.param({}, id="in turn"),
    # As on a GPU, a step is launched before the last one's results are read.
    pytest.param(
        {"disable_overlap_schedule": False, "disaggregation_decode_polling_interval": 3},
        id="overlapped",
        marks=pytest.mark.full,
    ),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=OPTIONS)
async def started(request, tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"))
    configs = [
        worker_config(role, model, request.param, {"silence_seconds": 60}) for role in ("prefill", "decode")
    ]
    async with workers(*configs) as (source, sink):
        sizes = [(await end.until(lambda status: status.pages.total)).pages.total for end in (source, sink)]
        yield SimpleNamespace(model=model, source=source, sink=sink, tap=sink.taps[0], sizes=sizes)


@pytest_asyncio.fixture(loop_scope="module")
async def pair(started):
    """No test loses a page."""
    yield started
    assert [await started.source.idle(), await started.sink.idle()] == started.sizes


async def ask(pair, asked):
    return await pair.sink.ask(asked, pair.source)


async def assert_right(pair, asked):
    answer = await ask(pair, asked)
    assert len(answer.tokens) == asked.max_tokens
    assert_greedy(pair.model, asked.prompt, answer.tokens, answer.logprobs)
    return answer


async def handoffs(pair, outcome):
    return await pair.sink.metric("baton_handoffs_total", outcome=outcome)


async def test_sixteen_at_once_are_right_and_the_sink_computes_no_prompt(pair):
    lengths = [1, 2, 15, 16, 17, 32, 33, 63, 64, 65, 80, 128, 129, 130, 257, 500]
    before = [await end.metric("baton_prompt_tokens_total") for end in (pair.source, pair.sink)]
    await asyncio.gather(*(assert_right(pair, request(random_tokens(length), 12)) for length in lengths))
    after = [await end.metric("baton_prompt_tokens_total") for end in (pair.source, pair.sink)]
    assert [new - old for new, old in zip(after, before, strict=True)] == [sum(lengths), 0]


async def test_the_sources_prefix_hits_are_counted_and_kept_apart_by_salt(pair):
    start = random_tokens(6 * PAGE + 5, "hits")
    for prompt, salt, cached in [(start, b"", 0), (start + [9] * 40, b"", 6 * PAGE), (start, b"other", 0)]:
        assert (await assert_right(pair, request(prompt, salt=salt))).cached_tokens == cached


async def test_priority_orders_only_a_tenants_own_requests(pair, monkeypatch):
    def asking(name, tenant, priority, length=2 * CHUNK):
        return replace(request(random_tokens(length, name), 1, tenant=tenant, priority=priority), id=name)

    def note(sequence, held):
        begun.append(sequence.asked.id)
        computed(sequence, held)

    cached = asking("cached", "third", 0, 12 * CHUNK + 1)
    await assert_right(pair, replace(cached, id="to cache"))
    await pair.source.idle()
    flood = [asking(f"flood {number}", "greedy", -1000) for number in range(5)]
    begun, tasks, source = [], [], pair.source.engine
    computed = source._computed
    monkeypatch.setattr(source, "_computed", note)
    # All are queued before the first is computed.
    os.kill(source._schedulers.pid, signal.SIGSTOP)
    try:
        for asked in [*flood, asking("urgent", "greedy", -2000), asking("modest", "other", 1000), cached]:
            tasks.append(asyncio.create_task(assert_right(pair, asked)))
            await until(lambda: len(source._rooms) == len(tasks))
    finally:
        os.kill(source._schedulers.pid, signal.SIGCONT)
    await asyncio.gather(*tasks)
    order = list(dict.fromkeys(begun))
    assert set(order[:3]) == {"cached", "urgent", "modest"}, order


async def test_logprobs_are_the_models_own_from_the_first_token_on(pair):
    sampling = Sampling(1.7, 40, 0.9, 0.5, 0.5, 1.3, {70: 3.0}, seed=1, logprobs=3)
    asked = request(random_tokens(30, "logprobs"), 6, sampling, grammar="start: /[a-z]{9}/")
    answer = await ask(pair, asked)
    for output, row in zip(
        answer.outputs, distributions(pair.model, asked.prompt, answer.tokens), strict=True
    ):
        values, tokens = row.topk(3)
        assert output.logprob == pytest.approx(row[output.token].item(), abs=1e-3)
        assert dict(output.top_logprobs) == pytest.approx(
            dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=1e-3
        )


async def test_a_seeded_answer_does_not_depend_on_its_neighbours(pair):
    asked = request(random_tokens(20, "seed"), 30, Sampling(temperature=1.5, seed=4))
    neighbour = request(random_tokens(20, "cut"), 60, Sampling(top_k=5, unseeded=True))
    alone = await ask(pair, asked)
    _, beside = await asyncio.gather(ask(pair, neighbour), ask(pair, replace(asked, id="beside")))
    assert beside.tokens == alone.tokens


async def test_a_resumed_request_goes_on_with_the_same_draws_penalties_and_grammar(pair):
    sampling = Sampling(1.2, 50, 0.95, 1.5, 1.7, 1.2, {70: 2.0}, seed=2**64 - 1, logprobs=0)
    for grammar in (None, "start: /([a-f]{5}[0-9]{3}){3}/"):
        asked = request(random_tokens(200, seed=2), 24, sampling, grammar=grammar)
        whole = await ask(pair, asked)
        assert whole.finish is (Finish.STOP if grammar else Finish.LENGTH)
        for given in (11, 23):
            rest = await ask(pair, replace(asked, id=f"from {given}", generated=whole.tokens[:given]))
            assert (rest.tokens, rest.finish) == (whole.tokens[given:], whole.finish)


async def test_bias_and_penalties_apply_as_on_the_other_engines(pair):
    await check_penalties(lambda asked, _: ask(pair, asked), pair.model)


async def test_limits_hold_from_the_first_token_on(pair):
    await check_limits(lambda asked, _: ask(pair, asked), pair.model)
    await check_min_p(lambda asked, _: ask(pair, asked))


async def test_only_the_requests_stop_tokens_and_the_context_end_an_answer(pair):
    sampling = Sampling(temperature=0, logit_bias={EOS: 100.0})
    for asked, tokens, finish in [
        (request([5], 3, sampling, stop_tokens=[EOS]), 1, Finish.STOP),
        (request([5], 3, sampling), 3, Finish.LENGTH),
        (request([5] * (pair.sink.engine.max_length - 2), 9, sampling), 2, Finish.LENGTH),
    ]:
        answer = await ask(pair, asked)
        assert (answer.tokens, answer.finish) == ([EOS] * tokens, finish)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [5, 10**6]}, "outside the model's vocabulary"),
        ({"prompt_logprobs": 1}, "do not score prompts"),
        ({"grammar": "start: nothing"}, "grammar is not valid"),
        ({"sampling": Sampling(logprobs=200)}, "top_logprobs"),
    ],
)
async def test_a_request_that_cannot_be_served_is_told_why(pair, fields, words):
    (output,) = (await pair.sink.outcome(replace(request([5, 6]), **fields), pair.source)).outputs
    assert words in output.error


async def test_without_a_prefill_worker_a_request_ends_in_an_error(pair):
    for sources in ([], [pair.sink]):
        (output,) = (await pair.sink.outcome(request([5, 6]), *sources)).outputs
        assert (output.finish, "cannot compute a prompt" in output.error) == (Finish.ERROR, True)


async def test_a_probe_is_neither_cached_nor_counted_and_a_prefill_worker_answers_it_alone(pair):
    async def counts():
        names = "baton_prompt_tokens_total", "baton_generated_tokens_total"
        return [await end.metric(name) for end in (pair.sink, pair.source) for name in names]

    asked, before = replace(probe(0, 512), prompt=random_tokens(2 * PAGE + 2)), await counts()
    answers = [
        await ask(pair, asked),
        await ask(pair, asked),
        await pair.source.ask(asked),
        await pair.source.ask(asked),
    ]
    for answer in answers:
        assert answer.cached_tokens == 0
        assert distance(answer.outputs, answers[0].outputs) < Rounding.SMALL.tolerance
    assert await counts() == before


@pytest.mark.parametrize("plane", ["kv", FIRST_TOKEN])
async def test_a_damaged_byte_is_read_again(pair, plane):
    async def damage(read, pages):
        if read == plane:
            await pair.tap.damage(read, pages)
        else:
            pair.tap.faults.append(damage)

    before = await handoffs(pair, Cause.DAMAGED)
    pair.tap.faults.append(damage)
    await assert_right(pair, request(random_tokens(100, plane)))
    assert await handoffs(pair, Cause.DAMAGED) == before + 1


@pytest.mark.parametrize(("length", "page"), [(5 * PAGE + 3, 0), (5 * PAGE, 4)], ids=["hit", "swapped in"])
async def test_a_page_that_is_damaged_in_the_sources_cache_is_computed_again(pair, monkeypatch, length, page):
    """A prompt's last page is never a hit. SGLang computes it, and then keeps the cached copy instead."""
    prompt, offered = random_tokens(length, "cache"), []
    (memory,) = pair.source.taps
    pin = pair.source.engine.pins["kv"].pin
    monkeypatch.setattr(
        pair.source.engine.pins["kv"], "pin", lambda pages: (offered.extend(pages), pin(pages))[1]
    )
    await assert_right(pair, request(prompt))
    await pair.source.idle()
    before = await pair.source.metric("baton_damaged_pages_total")
    await memory.damage("kv", [offered[page]])
    assert (await assert_right(pair, request(prompt))).cached_tokens == 0
    assert await pair.source.metric("baton_damaged_pages_total") == before + 1
    assert (await assert_right(pair, request(prompt))).cached_tokens == (length - 1) // PAGE * PAGE


async def test_a_lease_that_lapses_is_not_committed_although_its_pages_were_read(pair):
    async def lapse(*_):
        driver = pair.source.worker._handoffs._source
        for lease in list(driver.source.leases):
            driver.abort(lease, Cause.LAPSED)
        await pair.source.idle()

    before = await handoffs(pair, Cause.LAPSED)
    pair.tap.faults.append(lapse)
    await assert_right(pair, request(random_tokens(3 * CHUNK, "lapse")))
    assert await handoffs(pair, Cause.LAPSED) == before + 1


async def test_a_source_keeps_its_pages_while_the_sink_is_slow(pair):
    resume = asyncio.Event()
    pair.tap.faults.append(lambda *_: resume.wait())
    slow = asyncio.create_task(assert_right(pair, request(random_tokens(3 * PAGE, "slow"))))
    await pair.source.until(lambda status: status.pages.pinned == 3)
    await assert_right(pair, request(random_tokens(3 * PAGE, "fast")))
    await pair.source.until(lambda status: (status.pages.pinned, status.pages.live) == (3, 0))
    resume.set()
    await slow


async def test_a_request_that_is_cancelled_in_mid_transfer_never_changes_anothers_pages(pair):
    """Its read lands late, as NIXL's may, while others decode."""
    reading, land = asyncio.Event(), asyncio.Event()

    async def late(plane, pages):
        reading.set()
        await land.wait()
        noise = torch.full((len(pages) * pair.sink.engine.layout[plane].page_bytes // 4,), 9.0)
        await pair.tap.scatter(plane, pages, noise.numpy().tobytes())

    pair.tap.faults.append(late)
    victim = request(random_tokens(CHUNK + 1, "victim"))
    pair.sink._session.start(victim, [pair.source.address])
    await reading.wait()
    pair.sink._session.cancel(victim.id)
    await pair.sink.until(lambda status: status.pages.quarantined == CHUNK // PAGE + 1)
    await pair.source.idle()
    generated = pair.sink.engine.stats().generated_tokens
    others = asyncio.gather(
        *(assert_right(pair, request(random_tokens(70, f"other {n}"), 60)) for n in range(4))
    )
    await until(lambda: pair.sink.engine.stats().generated_tokens > generated + 8)
    assert pair.sink.engine.stats().pages.quarantined
    land.set()
    await others


async def test_cancelling_at_any_moment_frees_both_workers(pair):
    for number in range(24):
        grammar = "start: /[a-z]+/" if number % 2 else None
        asked = request(random_tokens(5 * CHUNK, f"cancel {number}"), 3000, grammar=grammar)
        pair.sink._session.start(asked, [pair.source.address])
        await asyncio.sleep(number**2 / 5000)
        pair.sink._session.cancel(asked.id)
    await assert_right(pair, request(random_tokens(40, "after")))


@pytest.mark.full
async def test_answers_that_outgrow_the_pool_are_retracted_and_stay_right(pair):
    before = await pair.sink.metric("baton_preemptions_total")
    await asyncio.gather(
        *(assert_right(pair, request(random_tokens(9, f"grow {n}"), 900)) for n in range(12))
    )
    assert await pair.sink.metric("baton_preemptions_total") > before


async def test_an_answer_that_is_moved_stops_and_frees_its_pages(pair):
    asked = request(random_tokens(20, "move"), 3000)
    pair.sink._session.start(asked, [pair.source.address])
    await pair.sink.until(lambda status: status.running)
    pair.sink._session.move(asked.id)
    while not (finish := (await pair.sink._queues[asked.id].get()).finish):
        pass
    assert finish is Finish.MOVED
    pair.sink._session.cancel(asked.id)


async def test_each_worker_warms_up_by_itself(pair, monkeypatch):
    for end in (pair.source, pair.sink):
        outputs, warm_up = [], WarmUp(end.engine, end.taps)
        monkeypatch.setattr(end.engine, "warm_up_batches", warm_up_batches(end.engine.max_length, CHUNK))
        monkeypatch.setattr(
            end.engine, "_emit", lambda new, all=outputs, to=warm_up: (all.extend(new), to.deliver(new))
        )
        await warm_up.run()
        # A decode worker makes up the first token, which the one grammar may not allow.
        assert sum(bool(output.error) for output in outputs) <= (end is pair.sink)
